"""The built-in parts, and the skeleton that joins them."""
