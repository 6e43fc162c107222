# Phi-3 mini, for 4k tokens (Abdin et al. 2024).
architecture: decoder_only
dim: 3072
depth: 32
heads: 32
vocab_size: 32064
max_length: 4096
positional: rope
attention: mha
pattern: {name: local, window: 2047}
feedforward: mlp
init: normal
