# @package _global_
# Do a few leading tokens rescue a pretrained model that is given a window (Xiao et al. 2023)?
# No training. It downloads 270 MB and needs the hf extra. Both windowed arms see at most 64 keys.
pretrained: HuggingFaceTB/SmolLM2-135M
data: {name: pydoc, validation: 0.2}
train: {steps: 0, length: 512, batch_size: 4}
arms:
  window of 64: {pattern: {name: local, window: 64}}
  window of 60 and the first 4: {pattern: {name: longformer, window: 60, global_tokens: 4}}
  all keys: {}
