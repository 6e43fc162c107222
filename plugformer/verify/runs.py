"""For probing a model under bidirectional runs: ids to try, and finding a layer that ignores them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.components.architectures import Model
from plugformer.components.model.wiring import Wiring
from plugformer.components.runs import run_ends
from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.sight import Sight, Span
from plugformer.verify import tolerances
from plugformer.verify.differences import is_close

ROUNDING = tolerances.leak(torch.float32)
"""In any precision, since a layer that ignores the runs does the same arithmetic with them as without."""
FEWEST_PAIRS = 8
"""A layer is judged only if the runs add so many pairs to its mask. Fewer might all get next to no weight."""


def sample_runs(rows: int, length: int, device: torch.device) -> Tensor:
    """Ids with an edge at each third of the row. The rows take turns: one id used twice with plain tokens between,
    blocks of five side by side, and two long runs side by side."""
    columns = torch.arange(length, device=device)
    third = (columns >= length // 3).long() + (columns >= 2 * length // 3)
    kinds = [(third != 1).long(), 1 + third + columns // 5, third]
    return torch.stack([kinds[row % len(kinds)] for row in range(rows)])


def furthest_seen(ids: Tensor) -> Tensor:
    """The last column that each token may see, in rows without padding or documents."""
    return run_ends(ids, torch.arange(ids.shape[1], device=ids.device).expand_as(ids), None)


@torch.no_grad()
def layer_ignoring_runs(
    model: Model, inputs: dict[str, Any], repeatable: Callable[[], AbstractContextManager[object]]
) -> Wiring | None:
    """The first layer whose attention gives the same with the `inputs`' runs as without, though its mask is wider.

    In the second pass each attention's output is replaced by the first pass's, so the next gets the same input too.
    """
    outputs: dict[Wiring, list[Tensor]] = {w: [] for stack in model.stacks[-1].with_inner() for w in stack.wirings}
    ignoring: list[Wiring] = []

    def note(wiring: Wiring, module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> None:
        outputs[wiring].append(output.clone())

    def compare(wiring: Wiring, module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
        if not outputs[wiring] or (before := outputs[wiring].pop(0)).shape != output.shape:
            return output
        judged = len(arguments) > 1 and _added_pairs(wiring, arguments[1]) >= FEWEST_PAIRS and output.any()
        if judged and is_close(output, before, ROUNDING):
            ignoring.append(wiring)
        return before

    for hook, given in ((note, inputs | {"bidirectional": None}), (compare, inputs)):
        with ExitStack() as stack, repeatable():
            for wiring in outputs:
                stack.enter_context(wiring.attention.register_forward_hook(partial(hook, wiring)))
            model(**given)
    return next(iter(ignoring), None)


def _added_pairs(wiring: Wiring, context: Context) -> int:
    """How many pairs the runs add to a layer's mask. Under a window of 1 there are none."""
    plain = Span(context.order, context.order, context.mask)
    with_runs = replace(plain, run_ends=getattr(context, "run_ends", None))
    wider, causal = (Sight(span, plain, True, wiring.pattern).mask() for span in (with_runs, plain))
    assert wider is not None and causal is not None
    return int((wider != causal).sum())
