# @package _global_
# A short run of a small model with Dynamic Tanh for its norms.
norm: {name: dyt, alpha: 1.0}
dim: 64
depth: 2
train: {steps: 300}
