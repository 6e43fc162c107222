"""Scoring a language model on the tasks of lm-evaluation-harness."""
