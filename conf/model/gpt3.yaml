# GPT-3 175B (Brown et al. 2020). The paper alternates dense and locally banded layers without giving the band,
# so all are dense here; `layers.every2.pattern=local` adds one.
defaults:
  - gpt2
  - _self_

dim: 12288
depth: 96
heads: 96
max_length: 2048
