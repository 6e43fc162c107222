# @package _global_
# Do gated activations beat plain ones at the same number of parameters (Shazeer 2020)?
# Two layers, on Python's language reference. Expect the differences to be near the noise.
dim: 64
depth: 2
optimizer: muon
train: {steps: 250}
match: parameters
seeds: 4
hydra:
  sweeper:
    params:
      activation: relu,gelu,geglu,swiglu
