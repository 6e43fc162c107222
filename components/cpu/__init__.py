"""Faster ways to the same numbers on a CPU. Each stands in for a formula that is written out where it is used."""
