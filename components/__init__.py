"""The built-in parts, and the model that joins them."""
