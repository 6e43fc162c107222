# @package _global_
# Does the best rate carry across widths under muP, where it does not without (Yang et al. 2022)?
# The answer is in each width's table of rates. The ladder makes its smallest size muP's base.
depth: 2
data: {name: pydoc, validation: 0.02}
train: {steps: 120, batch_size: 16, length: 32}
ladder: {dim: [32, 256], heads: [2, 16]}
lr_grid: [1.0e-3, 2.0e-3, 4.0e-3, 8.0e-3, 1.6e-2, 3.2e-2, 6.4e-2]
seeds: 2
hydra:
  sweeper:
    params:
      parametrization: standard,mup
