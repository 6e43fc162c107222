# OLMoE 1B-7B (Muennighoff et al. 2024), without the z-loss on its router.
architecture: decoder_only
dim: 2048
depth: 16
heads: 16
vocab_size: 50304
max_length: 4096
modifiers:
  qk_norm_across_heads: true
feedforward: {name: moe, experts: 64, active: 8, renormalize: false, ratio: 6} # each is 1024 wide
init: normal
