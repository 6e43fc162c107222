# @package _global_
# Do negative eigenvalues let a linear recurrence learn parity (Grazzi et al. 2024)?
# Trained on 40 bits, and compared on 160. Right on the first 40 and guessing on the rest would score 0.625.
task: parity
attention: gated_delta
positional: none
dim: 32
depth: 2
heads: 2
train: {steps: 1000, batch_size: 32, length: 40, lr: 1.0e-2}
eval: {lengths: [40, 80, 160]}
metric: accuracy@160
seeds: 5
hydra:
  sweeper:
    params:
      attention.negative_eigenvalues: false,true
