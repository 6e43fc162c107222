# XLM-RoBERTa base with its masked-LM head (Conneau et al. 2020).
defaults:
  - bert
  - _self_

vocab_size: 250002
max_length: 514 # the published table, of which that model reads 512 rows
embedding: {segments: 1}
norm: {eps: 1e-5}
