# @package _global_
# Does post-norm need warm-up where pre-norm does not (Xiong et al. 2020)?
# Eight narrow layers, on Python's language reference. The answer is the interaction of the two factors.
dim: 64
depth: 8
norm: layer
activation: relu
optimizer: {name: adamw, betas: [0.9, 0.98]}
train: {steps: 300, batch_size: 8, length: 32, lr: 8e-3}
seeds: 3
hydra:
  sweeper:
    params:
      block: pre_norm,post_norm
      train.warmup: 100,0
