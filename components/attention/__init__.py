"""Token mixers: softmax attention, linear attention and state-space models, and the recurrent baselines."""
