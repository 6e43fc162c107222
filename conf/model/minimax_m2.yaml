# MiniMax-M2 (MiniMax 2025).
architecture: decoder_only
dim: 3072
depth: 62
heads: 48
vocab_size: 200064
max_length: 196608
positional: {name: rope, base: 5000000, fraction: 0.5}
norm: {name: rms, eps: 1e-6}
attention: {name: gqa, group_size: 6, head_dim: 128}
modifiers:
  qk_norm_across_heads: true
feedforward: {name: moe, experts: 256, active: 8, routing: sigmoid, bias_rate: 0.001, ratio: 6} # each is 1536 wide
init: normal
