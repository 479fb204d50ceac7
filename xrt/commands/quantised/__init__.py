"""The steps of a check or a replay whose file is quantised, or in half precision."""
