"""Token mixers: kinds of softmax attention, linear-time mixers and the recurrent baselines."""
