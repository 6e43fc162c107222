"""Seeing how large the tensors of a computation get, on any device."""

import weakref

from torch import Tensor
from torch.utils._pytree import tree_leaves

from plugformer.components.torch_internals import DispatchMode


class LogitRows(DispatchMode):
    """`most` is the most rows of any [..., vocab_size] tensor that an operator has made. `matmuls` counts those."""

    def __init__(self, vocab_size):
        super().__init__()
        self.vocab_size, self.most, self.matmuls = vocab_size, 0, 0

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        out = operator(*arguments, **(named or {}))
        self.matmuls += operator.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "linear", "_linear_pointwise")
        for tensor in tree_leaves(out):
            if isinstance(tensor, Tensor) and tensor.shape[-1:] == (self.vocab_size,):
                self.most = max(self.most, tensor.numel() // self.vocab_size)
        return out


class PeakBytes(DispatchMode):
    """`most` is the most bytes that were alive at once, of the tensors that operators have made meanwhile."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = {}, 0

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        out = operator(*arguments, **(named or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(out) if isinstance(leaf, Tensor)):
            if storage.device.type != "meta" and id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
                self.most = max(self.most, sum(self.alive.values()))
        return out
