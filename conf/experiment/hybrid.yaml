# @package _global_
# Full attention against MoBA, which sees 96 of 256 tokens, and a hybrid of three Kimi delta layers to one of attention.
dim: 64
depth: 4
heads: 2
train: {steps: 1000, batch_size: 8, length: 256}
match: parameters
seeds: 3
arms:
  full: {}
  moba: [attention=moba, attention.block_size=32, attention.blocks=3]
  hybrid: [attention=kimi_delta, layers.every4.attention=mha]
