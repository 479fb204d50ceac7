"""Values that every layer shares: options, targets, findings, the report and errors."""
