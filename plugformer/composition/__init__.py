"""From overrides and YAML to a frozen spec, and from a spec to a model."""
