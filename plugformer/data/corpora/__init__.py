"""Text or token files as one stream of token ids, from which language modelling draws its batches."""
