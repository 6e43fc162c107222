# GPT-NeoX-20B (Black et al. 2022).
architecture: decoder_only
dim: 6144
depth: 44
heads: 64
vocab_size: 50432
max_length: 2048
positional: {name: rope, fraction: 0.25}
block: parallel
norm: layer
attention: {name: mha, bias: true}
feedforward: {name: mlp, bias: true}
activation: gelu_tanh
init: normal
