"""Putting a model on its devices: precision, DDP and FSDP, compiling, and memory."""
