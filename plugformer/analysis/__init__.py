"""What can be said of a model without running it: its costs, its kernels, and drawings."""
