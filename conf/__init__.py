"""Hydra YAML: the primary config, model presets and experiments."""
