"""The attention mask and bias: the one definition behind every dense mask, tile and block mask."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugformer.registry.contracts.pattern import Pattern
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.errors import PluginError


@dataclass(frozen=True)
class Sequences:
    """A batch's rows, laid end to end and cut into sequences, as variable-length kernels take them (`cu_seqlens`).

    Each sequence is one whole document, or else a run of padding. Every token is in one. Under a CUDA graph
    their number is fixed, so the last ones are empty.
    """

    edges: Tensor
    """[sequences + 1], in int32: where each starts among the batch x length tokens, and where the last ends."""
    longest: int
    """No sequence is longer."""


@dataclass(frozen=True)
class Span:
    """The position ids, padding mask and document ids of some tokens. Each is [batch or 1, length] or None."""

    order: Tensor
    """The number of real tokens before each in its document. Causality and patterns read this."""
    positions: Tensor
    """What positionals read: `order`, unless the caller gave position ids."""
    mask: Tensor | None = None
    """True at real tokens."""
    documents: Tensor | None = None
    marks: Tensor | None = None
    """The caller's `global_mask`: true at global tokens."""
    sequences: Sequences | None = None
    """What `mask` and `documents` amount to, if the host knows it and no padding lies within a document. A part of the
    span has none."""
    run_ends: Tensor | None = None
    """For queries, in a pass with `bidirectional` runs: the `order` of the last token in each one's run, or else its
    own. Causality then lets it see that far."""
    run_stops: tuple[int, ...] | None = None
    """If the host knows it: for each column, a column at which every row's run there has ended. A part of the span has
    none."""

    @property
    def length(self) -> int:
        return self.order.shape[1]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Span":
        optional = (self.mask, self.documents, self.marks, self.run_ends)
        mask, documents, marks, run_ends = [None if t is None else change(t) for t in optional]
        return Span(change(self.order), change(self.positions), mask, documents, marks, run_ends=run_ends)

    def part(self, columns: slice) -> "Span":
        """The same for a range of the tokens."""
        # The slice is unpacked, since torch.compile would specialise on a slice that a closure holds.
        start, stop, step = columns.start, columns.stop, columns.step
        return self.map(lambda tensor: tensor[:, start:stop:step])


@dataclass(frozen=True)
class Sight:
    """The attention mask and bias, as rules that can be evaluated for any range of queries and keys."""

    queries: Span
    keys: Span
    causal: bool = False
    """Whether later keys are hidden. With `has_runs`, those in a query's own run are not."""
    pattern: Pattern | None = None
    """None when it excludes nothing."""
    positional: Positional | None = None
    """None when it has no bias."""
    offset: int | None = None
    """If it is known: query i is the token at key column `offset + i`, and the columns are in the order of time."""
    counted: bool = False
    """True unless the caller gave position ids."""

    @property
    def has_runs(self) -> bool:
        """Whether it has `bidirectional` runs. Only a backend that lists that in `opts_in` is sent any."""
        return self.causal and self.queries.run_ends is not None

    @property
    def regular(self) -> bool:
        """Whether the column numbers alone decide the mask: it is `unbroken`, and has no runs."""
        return self.unbroken and not self.has_runs

    @property
    def unbroken(self) -> bool:
        """Whether the pattern can go by column numbers: there is no padding, packing or `global_mask`."""
        extras = (self.queries.mask, self.keys.mask, self.keys.documents, self.keys.marks)
        return self.offset is not None and all(extra is None for extra in extras)

    def allows(self, query: Span, key: Span) -> Tensor | None:
        """The mask, pointwise over two spans whose tensors broadcast, or None. Padding sees nothing."""
        rules = [mask for mask in (query.mask, key.mask) if mask is not None]
        if self.causal:
            rules.append(key.order <= (query.order if query.run_ends is None else query.run_ends))
        if query.documents is not None and key.documents is not None:
            rules.append(query.documents == key.documents)
        if self.pattern is not None:
            if query.marks is not None and key.marks is not None:
                rules.append(self.pattern.allows_marked(query.order, key.order, query.marks, key.marks))
            else:
                rules.append(self.pattern.allows(query.order, key.order))
            if (found := getattr(rules[-1], "dtype", type(rules[-1]))) != torch.bool:
                raise PluginError(
                    f"{type(self.pattern).__name__}.allows must return a tensor of booleans, not {found}."
                )
        allowed = None
        for rule in rules:
            allowed = rule if allowed is None else allowed & rule
        return allowed

    def mask(self) -> Tensor | None:
        """The dense mask, true where allowed, to broadcast to [batch, 1, queries, keys]; None if all is allowed."""
        return self.allows(self.queries.map(lambda t: t[:, None, :, None]), self.keys.map(lambda t: t[:, None, None]))

    def bias(self, heads: int) -> Tensor | None:
        """The dense bias, broadcastable to [batch, heads, queries, keys]; None if there is none."""
        if self.positional is None:
            return None
        query, key = self.queries.positions, self.keys.positions
        head = torch.arange(heads, device=query.device)
        return self.positional.bias(head[None, :, None, None], query[:, None, :, None], key[:, None, None])

    def part(self, queries: slice, keys: slice) -> "Sight":
        """The same rules for one tile: a range of the queries and of the keys. It keeps `mask` and `bias` small."""
        return replace(
            self,
            queries=self.queries.part(queries),
            keys=self.keys.part(keys),
            offset=None if self.offset is None else self.offset + queries.start - keys.start,
        )
