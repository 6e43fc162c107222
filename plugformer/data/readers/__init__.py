"""The sources behind `data=`, one file format to a module. `splits.py` holds the train/validation split."""
