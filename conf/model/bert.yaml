# BERT base with its masked-LM head (Devlin et al. 2019).
architecture: encoder_only
dim: 768
depth: 12
heads: 12
vocab_size: 30522
max_length: 512
embedding: {name: token, segments: 2}
positional: learned
input_norm: true
block: post_norm
norm: {name: layer, eps: 1e-12}
attention: {name: mha, bias: true}
feedforward: {name: mlp, bias: true}
activation: gelu
head: {name: lm, tied: true, bias: true, transform: true}
init: normal
