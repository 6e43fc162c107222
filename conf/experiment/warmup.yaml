# @package _global_
# Does post-norm need warm-up where pre-norm does not (Xiong et al. 2020)?
# Six narrow layers, on Python's language reference. The answer is the interaction of the two factors.
dim: 64
depth: 6
norm: layer
activation: relu
embedding: {scale: true}
init: normal # from the larger fan_in weights, a deep post-norm stack learns nothing even with warm-up
data: {name: pydoc, validation: 0.05}
optimizer: {name: adamw, betas: [0.9, 0.98]}
train: {steps: 250, batch_size: 8, length: 32, lr: 1.5e-2}
seeds: 3
hydra:
  sweeper:
    params:
      block: pre_norm,post_norm
      train.warmup: 100,0
