"""What Gated DeltaNet and Mamba-2 have in common."""

import torch.nn.functional as F
from torch import Tensor, nn

from plugformer.components.attention.gates import Decay
from plugformer.components.sequence_ops import CausalConv
from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Attention, Context, Shapes
from plugformer.registry.contracts.optional import Float32


class ScanMixer(Attention):
    """Holds the inputs of a linear recurrence: convolved queries, keys and values, a decay, and a matrix as state."""

    uses = frozenset()
    training_only = ("scan_kernel",)

    def __init__(
        self,
        dim: int,
        *,
        key_heads: int,
        key_width: int,
        value_heads: int,
        value_width: int,
        conv_size: int,
        kernel: str,
        conv_bias: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.key_heads, self.value_heads = key_heads, value_heads
        self.key_width, self.value_width, self.scan_kernel = key_width, value_width, kernel
        keys, values = key_heads * key_width, value_heads * value_width
        self.query, self.key, self.value = Linear(dim, keys, bias), Linear(dim, keys, bias), Linear(dim, values, bias)
        widths = {"query": keys, "key": keys, "value": values}
        self.convs = nn.ModuleDict({name: CausalConv(width, conv_size, conv_bias) for name, width in widths.items()})
        self.decay = Decay(dim, value_heads, bias)

    def state(self) -> Shapes:
        return {"matrix": Float32([self.value_heads, self.key_width, self.value_width])}

    def convolved(self, name: str, x: Tensor, context: Context) -> Tensor:
        """The "query", "key" or "value" of x, after its convolution and SiLU. The heads are not split yet."""
        return F.silu(self.convs[name](getattr(self, name)(x), context))
