# @package _global_
# Does ALiBi extrapolate where sinusoids and RoPE do not (Press et al. 2021)?
# Trained on 64 characters of Python's language reference, through the flash backend, and compared at 256.
backend: flash
dim: 64
depth: 2
embedding: {scale: true} # as in Vaswani et al. 2017; without it, the sinusoids drown the tokens
optimizer: muon
train: {steps: 300, length: 64}
eval: {lengths: [64, 128, 256]}
metric: val_loss@256
seeds: 3
hydra:
  sweeper:
    params:
      positional: sinusoidal,rope,alibi
