# The smallest GPT-2 (Radford et al. 2019).
architecture: decoder_only
dim: 768
depth: 12
heads: 12
vocab_size: 50257
max_length: 1024
positional: learned
block: pre_norm
norm: layer
attention: {name: mha, bias: true}
feedforward: {name: mlp, bias: true}
activation: gelu_tanh
head: {name: lm, tied: true}
init: {name: normal, scale_residual: true}
