# @package _global_
# Do short convolutions speed up the learning of recall (Allen-Zhu 2025)?
# The task and sizes of experiment=recall, with RoPE. The validation curves show when each arm finds the answer.
task: {name: recall, pairs: 8, symbols: 32}
dim: 64
depth: 2
heads: 2
optimizer: muon
train: {steps: 800, batch_size: 24, length: 24}
eval: {every: 50}
match: parameters
seeds: 6
hydra:
  sweeper:
    params:
      block: pre_norm,conv_pre_norm
