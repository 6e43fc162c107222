# @package _global_
# Three positional encodings on Python's language reference, through the flash backend.
backend: flash
dim: 64
depth: 2
optimizer: muon
train: {steps: 300}
seeds: 3
hydra:
  sweeper:
    params:
      positional: sinusoidal,rope,alibi
