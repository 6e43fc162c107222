"""Token mixers: softmax attention, latent attention and the recurrent baselines."""
