"""Generating with a model: sessions, and replayed one-token steps."""
