# @package _global_
# Does QK norm widen the range of rates that train well (Wortsman et al. 2023)?
# Each rate is a named task, so that each gets a baseline and a verdict of its own.
dim: 64
depth: 4
train: {steps: 250}
seeds: 3
tasks:
  rate 3e-4: [train.lr=3e-4]
  rate 3e-3: [train.lr=3e-3]
  rate 3e-2: [train.lr=3e-2]
  rate 1e-1: [train.lr=1e-1]
  rate 3e-1: [train.lr=3e-1]
hydra:
  sweeper:
    params:
      attention.qk_norm: false,true
