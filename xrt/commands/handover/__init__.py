"""`xrt handover`: all that the serving side needs of a checked model, with tests."""
