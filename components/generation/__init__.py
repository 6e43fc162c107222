"""Generation: decoding sessions, and one-token steps replayed from CUDA graphs or from a CPU tape."""
