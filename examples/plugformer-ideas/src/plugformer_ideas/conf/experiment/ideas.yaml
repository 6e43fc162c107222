# @package _global_
# Value residual, Canon layers and forgetting attention against the baseline, at matched parameters.
dim: 64
depth: 4
train: {steps: 1000, length: 128}
match: parameters
seeds: 3
arms:
  baseline: {}
  value_residual: [modifiers.value_residual=true]
  canon: [block=canon]
  forgetting: [modifiers.forgetting=true]
