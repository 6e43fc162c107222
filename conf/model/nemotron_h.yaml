# Nemotron-H 8B (NVIDIA 2025). Each layer has one sublayer: Mamba-2 (M), an MLP (-) or attention (*).
# M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-
architecture: decoder_only
dim: 4096
depth: 52
heads: 128
vocab_size: 131072
max_length: 8192
positional: none
attention: {name: mamba2, state_dim: 128, group_size: 16}
feedforward: none
activation: relu2
layers:
  "1": &mlp
    attention: none
    feedforward: {name: mlp, ratio: 5.25}
  "3": *mlp
  "5": *mlp
  "7": &attends
    heads: 32
    attention: {name: gqa, group_size: 4}
  "8": *mlp
  "10": *mlp
  "12": *mlp
  "14": *mlp
  "16": *mlp
  "18": *attends
  "19": *mlp
  "21": *mlp
  "23": *mlp
  "25": *mlp
  "27": *mlp
  "29": *attends
  "30": *mlp
  "32": *mlp
  "34": *mlp
  "36": *mlp
  "38": *mlp
  "40": *attends
  "41": *mlp
  "43": *mlp
  "45": *mlp
  "47": *mlp
  "49": *mlp
  "51": *mlp
init: normal
