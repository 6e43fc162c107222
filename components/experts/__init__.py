"""The mixture of experts: its layer, and the arithmetic of its router."""
