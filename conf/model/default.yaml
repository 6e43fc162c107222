# A small modern decoder. It is also what every other preset falls back on. Its parts are the default of each kind,
# in registry/kinds.py: pre-norm blocks with RMSNorm, multi-head attention, RoPE and SwiGLU.
dim: 128
depth: 4
heads: 4
vocab_size: 256
max_length: 1024
dropout: 0.0
input_norm: false
start_token: null
eos: null
max_new_tokens: null
