"""Kinds and their contracts, the pluggy hook, discovery and option schemas."""
