"""The `auto` and `reference` backends."""
