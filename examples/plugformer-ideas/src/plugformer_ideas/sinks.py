import torch
from torch import Tensor

import plugformer


class Sinks(plugformer.Modifier):
    """Each head has a learned logit s that joins the softmax and has no value (gpt-oss, 2025).

    The weights exp(score) / (Z + exp(s)) are the usual ones times Z / (Z + exp(s)), which is sigmoid(log Z - s).
    """

    graph_safe = needs_lse = True

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(heads))

    def modify_output(self, out: Tensor, lse: Tensor, x: Tensor, context: plugformer.Context) -> Tensor:
        return out * (lse - self.logits[:, None]).sigmoid()[..., None]
