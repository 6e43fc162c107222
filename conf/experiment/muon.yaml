# @package _global_
# Does Muon beat AdamW when each has its best rate (Jordan 2024)?
# Two layers, on Python's language reference. Muon's matrices take twice the rate that is listed.
dim: 64
depth: 2
train: {steps: 350}
lr_grid: [2.5e-3, 5.0e-3, 1.0e-2, 2.0e-2, 4.0e-2]
seeds: 4
hydra:
  sweeper:
    params:
      optimizer: adamw,muon
