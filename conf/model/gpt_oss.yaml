# gpt-oss-20b (OpenAI 2025).
architecture: decoder_only
dim: 2880
depth: 24
heads: 64
vocab_size: 201088
max_length: 131072
positional: {name: rope, base: 150000, scaling: yarn, factor: 32, original_length: 4096, whole_pairs: false}
attention: {name: gqa, group_size: 8, head_dim: 64, bias: true}
modifiers:
  sinks: true
pattern: {name: local, window: 128}
feedforward: {name: moe, experts: 32, active: 4, ratio: 6, bias: true, router_bias: true} # each expert is dim wide
activation: clamped_swiglu
layers:
  every2: {pattern: full}
init: normal
