"""The `auto` and `reference` backends, and the tiled kernel that backend plugins share."""
