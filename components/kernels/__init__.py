"""Faster or leaner ways to the same numbers. Each stands in for a formula that is written out elsewhere."""
