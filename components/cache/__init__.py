"""What a causal model keeps between chunks: keys, values and recurrent state."""
