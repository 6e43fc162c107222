"""Putting a model on its devices: precision, DDP and FSDP, and memory."""
