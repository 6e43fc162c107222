# The default decoder with a mixture of experts in every second layer.
layers:
  every2:
    feedforward: {name: moe, experts: 8}
