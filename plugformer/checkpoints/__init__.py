"""Stored models: our format, other libraries' formats, and moving weights between compositions."""
