# nanochat d20 (Karpathy 2025), as transformers has it: without the later value embeddings, scalars and windows.
architecture: decoder_only
dim: 1280
depth: 20
heads: 10
vocab_size: 65536
max_length: 2048
input_norm: true
norm: {name: rms, eps: 1e-6, weight: false}
attention: {name: mha, qk_norm: true}
activation: relu2
head: {name: lm, cap: 15}
init: normal
