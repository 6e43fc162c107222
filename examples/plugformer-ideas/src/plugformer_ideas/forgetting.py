import torch.nn.functional as F
from torch import Tensor

import plugformer


class ForgetGate(plugformer.Modifier):
    """Adds the sum of log f_t over key < t <= query, with f_t = sigmoid(w x_t + b) for each head (Lin et al. 2025).

    That sum is c[query] - c[key], where c is the running sum of log f.
    """

    graph_safe = True

    def __init__(self, dim: int, heads: int, causal: bool) -> None:
        super().__init__()
        if not causal:
            raise plugformer.ConfigError("A forget gate needs a causal stack. Use decoder.modifiers.forgetting=true.")
        self.heads = heads
        self.gate = plugformer.Linear(dim, heads, bias=True)
        self.running_sum = plugformer.RunningSum(heads)

    def history(self) -> dict[str, tuple[int, ...]]:
        return {"c": (self.heads, 1)}

    def modify_scores(self, x: Tensor, context: plugformer.Context) -> plugformer.ScoreMod:
        c = self.running_sum(F.logsigmoid(self.gate(x)), context).mT
        seen = context.recall(x, lambda _: {"c": c[..., None]})["c"][..., 0]
        return plugformer.ScoreMod(lambda score, query, key: score + (query["c"] - key["c"]), {"c": c}, {"c": seen})
