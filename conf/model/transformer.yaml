# The base model of Vaswani et al. 2017.
architecture: encoder_decoder
dim: 512
depth: 6
heads: 8
vocab_size: 37000
max_length: 512
embedding: {name: token, scale: true}
positional: sinusoidal
block: post_norm
norm: layer
attention: {name: mha, bias: true}
cross_attention: {name: mha, bias: true}
feedforward: {name: mlp, bias: true}
activation: relu
head: {name: lm, tied: true}
init: xavier
