"""`train`, `evaluate`, `ablate` and `multirun`, as both Python and the commands call them."""
