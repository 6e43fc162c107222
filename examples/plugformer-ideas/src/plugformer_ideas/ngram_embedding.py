import torch
from torch import Tensor, nn

import plugformer

PRIME, MULTIPLIER = 2**31 - 1, 1_000_003


class NgramEmbedding(plugformer.Connection):
    """x + W [table_n[hash(the last n tokens)] for n from 2 to `longest`]: n-gram embeddings (Huang et al. 2025).

    Each table has `rows` rows of `width`. The hash is a polynomial in the ids, modulo a prime. The sum is taken as the
    stream enters a layer, so `layers.0.connections.ngram_embedding=true` adds to the embeddings alone.
    """

    graph_safe = True
    check_with = ({"rows": 97, "width": 6},)

    def __init__(
        self, dim: int, *, longest: plugformer.Count = 3, rows: plugformer.Count = 4093, width: plugformer.Count = 16
    ) -> None:
        super().__init__()
        if longest < 2:
            raise plugformer.ConfigError("connections.ngram_embedding.longest must be at least 2.")
        self.rows = rows
        self.previous = plugformer.PreviousTokens(longest - 1)
        self.tables = nn.ModuleList(plugformer.Table(rows, width) for _ in range(longest - 1))
        self.out = plugformer.Linear((longest - 1) * width, dim, role="residual")

    def before_layer(self, x: Tensor, context: plugformer.Context) -> Tensor:
        hashed, found = context.tokens, []
        for table, earlier in zip(self.tables, self.previous(context).unbind(-1), strict=True):
            hashed = (hashed * MULTIPLIER + earlier + 1) % PRIME  # -1 stands before a document's start
            found.append(table(hashed % self.rows))
        return x + self.out(torch.cat(found, -1))
