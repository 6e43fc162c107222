"""Trying a model out, to see that it computes what it should."""
