# T5 small (Raffel et al. 2020).
architecture: encoder_decoder
dim: 512
depth: 6
heads: 8
vocab_size: 32128
max_length: 512
positional: t5
block: pre_norm
norm: {name: rms, eps: 1e-6}
attention: {name: mha, scale: 1.0}
cross_attention: {name: mha, scale: 1.0}
activation: relu
head: {name: lm, tied: true, scale: true}
init: normal
