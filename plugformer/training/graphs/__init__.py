"""A training step on a GPU, recorded once and replayed as CUDA graphs."""
