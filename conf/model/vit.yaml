# ViT-Base with patches of 16 pixels (Dosovitskiy et al. 2021). A task or head.labels names the classes.
architecture: encoder_only
dim: 768
depth: 12
heads: 12
max_length: 197 # 14 x 14 patches and the class token
embedding: {name: patch, image_size: 224, patch_size: 16, channels: 3}
positional: learned
block: pre_norm
norm: {name: layer, eps: 1e-12}
attention: {name: mha, bias: true}
feedforward: {name: mlp, bias: true}
activation: gelu
head: {name: classifier, pooling: first}
init: normal
