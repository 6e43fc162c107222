"""Decoding strategies (greedy, sampling and beam search) and logits processors."""
