# A small modern decoder. It is also what every other preset falls back on. The parts are each kind's default, named
# here so that they can be read and interpolated, as in out=runs/${norm}. A new kind or key needs no line here.
architecture: decoder_only
dim: 128
depth: 4
heads: 4
vocab_size: 256
max_length: 1024
dropout: 0.0
input_norm: false
embedding: token
positional: rope
block: pre_norm
norm: rms
attention: mha
cross_attention: mha
pattern: full
backend: auto
feedforward: mlp
activation: swiglu
head: lm
init: fan_in
parametrization: standard
start_token: null
eos: null
max_new_tokens: null
decoding: greedy
