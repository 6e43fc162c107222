"""Carrying out a list of runs, under any Hydra launcher."""
