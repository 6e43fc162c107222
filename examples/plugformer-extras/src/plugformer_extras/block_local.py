from torch import Tensor

import plugformer


class BlockLocal(plugformer.Pattern):
    """Tokens see only their own block of `size` consecutive tokens."""

    check_with = ({"size": 4},)

    def __init__(self, *, size: plugformer.Count = 32) -> None:
        self.size = size

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        return query // self.size == key // self.size

    def reach(self) -> plugformer.Reach:
        return plugformer.Reach(self.size - 1)
