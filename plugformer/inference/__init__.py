"""Using a trained model on text and images: what `generate`, `chat` and `predict` do."""
