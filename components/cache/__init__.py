"""The KV cache: the keys, values and recurrent state that a causal model keeps between chunks."""
