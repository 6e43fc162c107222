from torch import Tensor

import plugformer


class SoftCap(plugformer.Modifier):
    """cap tanh(score / cap), which keeps every score within `cap` of zero (Gemma 2, 2024)."""

    graph_safe = True
    priority = -1  # it caps q k^T itself, before another modifier adds to that
    check_with = ({"cap": 2.0},)

    def __init__(self, *, cap: plugformer.Positive = 50.0) -> None:
        super().__init__()
        self.cap = cap

    def modify_scores(self, x: Tensor, context: plugformer.Context) -> plugformer.ScoreMod:
        return plugformer.ScoreMod(lambda score, query, key: self.cap * (score / self.cap).tanh())
