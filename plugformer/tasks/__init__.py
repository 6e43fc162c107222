"""The tasks behind `task=`. Each makes batches from data, and defines the loss and the metrics."""
