"""Bundled plugins, each on its own entry point."""
