# @package _global_
# Can an LSTM or a local window do associative recall as attention does (Arora et al. 2023)?
# Each row lists eight keys with their values, and then asks for each. The window is too short to reach most of them.
task: {name: recall, pairs: 8, symbols: 32}
dim: 64
depth: 2
heads: 2
feedforward: {ratio: 3}
positional: t5 # a learned bias finds the previous token within this budget, which RoPE does not
optimizer: muon
train: {steps: 450, batch_size: 24, length: 24}
eval: {every: 75}
match: parameters
seeds: 3
arms:
  attention: {}
  lstm: {attention: lstm, positional: none}
  window of 4: {pattern: {name: local, window: 4}}
