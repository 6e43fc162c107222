import torch
import torch.nn.functional as F
from torch import Tensor, nn

import plugformer


class AttentionResiduals(plugformer.Connection):
    """Each branch reads the sum over i of softmax(w . rms(v_i)) v_i: attention residuals (Kimi Team 2026).

    v_0 is the embedding, and the other v_i are the earlier branches' outputs. The head reads such a sum too. Each v_i
    is taken as the stream's change since the branch before, so it includes whatever other connections have added.
    """

    graph_safe = True

    def __init__(self, dim: int, branches: tuple[str, ...], first: bool, layer: int, depth: int) -> None:
        super().__init__()
        readers = branches[1:] if first else branches  # the very first has only the embedding to read
        self.queries = nn.ParameterDict({name: torch.zeros(dim) for name in readers})
        self.final_query = nn.Parameter(torch.zeros(dim)) if layer == depth - 1 else None
        self.last_branch = branches[-1]

    def join(self, name: str, x: Tensor, branch: plugformer.Branch, context: plugformer.Context) -> Tensor:
        values = self._values(x, context) if name in self.queries else x[None]
        context.publish("attention_residuals", values)
        x = x + branch(self._attend(self.queries[name], values) if name in self.queries else x)
        if name == self.last_branch and self.final_query is not None:
            return self._attend(self.final_query, self._values(x, context))
        return x

    def _values(self, x: Tensor, context: plugformer.Context) -> Tensor:
        """[values, batch, length, dim], which add up to the stream `x`."""
        earlier = context.read("attention_residuals")
        return x[None] if earlier is None else torch.cat([earlier, (x - earlier.sum(0))[None]])

    def _attend(self, query: Tensor, values: Tensor) -> Tensor:
        scores = (F.rms_norm(values, query.shape, eps=1e-6) * query).sum(-1, keepdim=True)
        return (scores.softmax(0) * values).sum(0)
