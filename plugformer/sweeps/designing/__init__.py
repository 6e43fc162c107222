"""From a command line to a checked list of runs."""
