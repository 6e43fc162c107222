# @package _global_
# Do short convolutions speed up the learning of recall (Allen-Zhu 2025)?
# The task and sizes of experiment=recall, with RoPE. The validation curves show when each arm finds the answer.
task: {name: recall, pairs: 8, symbols: 32}
dim: 64
depth: 2
heads: 2
optimizer: muon
train: {steps: 300, batch_size: 24, length: 24}
eval: {every: 25}
match: parameters
seed: 100 # the budget was chosen after a look at seeds 0 to 5
seeds: 10
hydra:
  sweeper:
    params:
      block: pre_norm,conv_pre_norm
