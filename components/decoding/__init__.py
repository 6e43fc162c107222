"""Decoders and logit processors."""
