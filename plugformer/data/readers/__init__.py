"""The sources behind `data=`, which read users' files."""
