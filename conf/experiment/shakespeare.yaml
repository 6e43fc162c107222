# @package _global_
# A short run to below nanoGPT's loss of 1.88 on Tiny Shakespeare's characters. Add data.path=FILE.
defaults:
  - override /data: text
dim: 96
depth: 2
heads: 3
attention: {qk_norm: true}
optimizer: {name: muon, ratio: 3, momentum: 0.85}
train: {steps: 290, batch_size: 16, length: 64}
