# The primary config. Each kind is a group that the registry fills; a null leaves the choice to the preset.
defaults:
  - _self_
  - model: null
  - architecture: null
  - attention: null
  - cross_attention: null
  - pattern: null
  - backend: null
  - positional: null
  - norm: null
  - activation: null
  - feedforward: null
  - block: null
  - embedding: null
  - head: null
  - init: null
  - parametrization: null
  - decoding: null
  - task: null
  - data: null
  - tokenizer: null
  - optimizer: null
  - schedule: null
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  job:
    chdir: false
