# The text model of Qwen3.5 35B-A3B (Qwen team 2026). Its layer for multi-token prediction is left out.
architecture: decoder_only
dim: 2048
depth: 40
heads: 16
vocab_size: 248320
max_length: 262144
positional: {name: rope, base: 10000000, fraction: 0.25}
norm: {name: rms, eps: 1e-6}
attention: {name: gated_delta, group_size: 2}
modifiers:
  output_gate: true
feedforward: {name: moe, experts: 256, active: 8, shared: 1, shared_gate: true, ratio: 3.375} # each is 512 wide
layers:
  every4:
    attention: {name: gqa, group_size: 8, head_dim: 256, qk_norm: true}
init: normal
