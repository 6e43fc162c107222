# Mamba-2 130M (Dao and Gu 2024).
architecture: decoder_only
dim: 768
depth: 24
heads: 24
vocab_size: 50288
max_length: 2048
positional: none
attention: {name: mamba2, state_dim: 128}
feedforward: none
head: {name: lm, tied: true}
init: normal
