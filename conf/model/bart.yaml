# BART base (Lewis et al. 2020).
architecture: encoder_decoder
dim: 768
depth: 6
heads: 12
vocab_size: 50265
max_length: 1024
positional: learned
input_norm: true
block: post_norm
norm: layer
attention: {name: mha, bias: true}
cross_attention: {name: mha, bias: true}
feedforward: {name: mlp, bias: true}
activation: gelu
head: {name: lm, tied: true}
init: normal
