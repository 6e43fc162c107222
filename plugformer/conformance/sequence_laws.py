"""Laws 1 to 3, on what a token's output may depend on: causality, the cache, and padding and packing."""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from plugformer.components.model.output import Output
from plugformer.conformance.check import law
from plugformer.conformance.comparison import Violation
from plugformer.conformance.subject import VOCABULARY, Subject, per_token
from plugformer.verify.leaks import LeakProbe

ROWS = 3
DRAWS_NOISE = "it draws noise in training mode, so two ways of running it cannot be compared there."
PER_TOKEN = ("inputs", "mask", "documents", "global_mask", "bidirectional")


@law(
    "causality",
    "A causal model's past outputs do not depend on later tokens.",
    "Something mixes along the length axis unmasked, such as a mean over dimension 1. Norms, activations and "
    "feed-forward layers must treat each token alone.",
    number=1,
    thorough=True,
    applies=lambda subject: subject.takes_tokens and subject.model.causal,
)
def causality(subject: Subject, length: int) -> None:
    if subject.looks_ahead:
        return
    inputs = subject.inputs(ROWS, length)
    expected, columns = subject.run(inputs), torch.arange(length, device=subject.device).expand(ROWS, -1)
    for cut in sorted({1, length // 2, length - 1} - {0, length}):
        subject.note_inputs(inputs, f"then with the tokens from column {cut} on changed")
        unmoved_by(subject, inputs, expected, columns >= cut, f"the outputs before column {cut} move")


def unmoved_by(subject: Subject, inputs: dict[str, Any], expected: Output, changed: Tensor, what: str) -> None:
    """Change some tokens. The outputs at the others must stay as they are."""
    other_tokens = (inputs["inputs"] + 1) % VOCABULARY
    probe = LeakProbe(subject.model, inputs, other_tokens, partial(subject.repeatable, subject.model))
    subject.expect_equal(per_token(probe.run(changed))[~changed], per_token(expected)[~changed], what)
    if subject.is_random and not subject.comparisons[-1].holds:
        # A part such as RReLU draws noise only for some inputs, so other tokens give every token other noise.
        if probe.gradient_reaches(changed):
            raise Violation(str(subject.comparisons[-1]))
        subject.comparisons.pop()
        subject.skips.append("its noise depends on its inputs, so in training only leaks with a gradient could show.")


@law(
    "cache",
    "Any split of a sequence into cached chunks equals the full pass, and reordering the cache equals recomputing.",
    "A position is taken from a tensor's shape, which ignores the cache offset, or state is kept outside "
    "context.recall and context.store, or a pattern's reach() is too small.",
    number=2,
    thorough=True,
    applies=lambda subject: causality.applies(subject) and not subject.pools,
)
def cache(subject: Subject, length: int) -> None:
    if subject.looks_ahead:
        return
    plain = subject.inputs(ROWS, length)
    if subject.is_random:
        subject.skips.append(DRAWS_NOISE)
        return
    few = min(length, 4)
    steps = [1] * length if length <= 16 else [1, 1, length - 2 - few, *[1] * few]
    chunks = [length // 3, 1, length // 2, length]
    in_chunks(subject, {name: value[:1] for name, value in plain.items()}, steps)
    ragged = padded_and_packed(subject, plain)
    in_chunks(subject, ragged, chunks, parents=[2, 0, 0])
    if length > subject.length:  # the rest differ from these in ways that length has no bearing on
        return
    in_chunks(subject, plain, chunks)
    in_chunks(subject, ragged, [length - few, *[1] * few], parents=[1, 2, 1, 0], static=True)
    if "global_mask" in ragged:  # the cache can be a ring buffer only without global tokens, so try that too
        in_chunks(subject, {name: value for name, value in ragged.items() if name != "global_mask"}, steps)


def in_chunks(
    subject: Subject, inputs: dict[str, Any], sizes: list[int], parents: list[int] | None = None, static: bool = False
) -> None:
    """With `parents`, the rows are reordered after the first chunk."""
    model, (rows, length) = subject.model, inputs["inputs"].shape
    edges = sorted({0, *(min(edge, length) for edge in accumulate(sizes))})
    lengths = "+".join(str(stop - start) for start, stop in pairwise(edges))
    how = f"fed in chunks of {lengths} to a {'static cache' if static else 'cache'}"
    if parents:
        how += f" that is reordered as {parents} after the first"
    subject.note_inputs(inputs, how)
    expected, state = per_token(subject.run(inputs)).detach(), model.new_cache(rows, length, static=static)
    largest = float(expected.abs().max())
    for start, stop in pairwise(edges):
        chunk = {name: value[:, start:stop] for name, value in inputs.items() if name in PER_TOKEN}
        with subject.repeatable(model), torch.no_grad():
            out = per_token(model(**(chunk if start else {**inputs, **chunk}), cache=state))
        real = chunk.get("mask", slice(None))
        subject.expect_equal(out[real], expected[:, start:stop][real], f"the chunk at column {start} differs", largest)
        if parents and not start:
            state.reorder(parents)
            inputs, expected = {name: value[parents] for name, value in inputs.items()}, expected[parents]


@law(
    "padding",
    "A padded row, left or right, equals that row alone; so does a packed document.",
    "Padding or another document leaks in. A mixer that does not call context.attend must honour context.mask and "
    "context.starts, a head and an auxiliary loss must honour the mask, and nothing may mix rows or count positions "
    "by column.",
    number=3,
    thorough=True,
    applies=lambda subject: subject.takes_tokens,
)
def padding(subject: Subject, length: int) -> None:
    if subject.is_random or subject.looks_ahead:
        _with_the_rest_changed(subject, padded_and_packed(subject, subject.inputs(ROWS, length)))
        return
    expected = subject.run(alone := subject.inputs(1, length))
    subject.note_inputs(rows := subject.inputs(ROWS, length), "together, and the last row alone")
    last = subject.run({name: tokens[-1:] for name, tokens in rows.items()})
    subject.expect_equal(per_token(subject.run(rows))[-1:], per_token(last), "a row differs in a batch")
    padded: dict[str, Tensor] = {}
    for name, row in alone.items():
        columns, size = torch.arange(row.shape[1] + 2, device=row.device), row.shape[1]
        mask = torch.stack([columns >= 2, columns < size, (columns != 0) & (columns != size // 2 + 1)])
        filler = (columns % VOCABULARY).repeat(ROWS, 1)
        padded |= {name: filler.masked_scatter(mask, row.repeat(ROWS, 1)), _argument(name, "mask"): mask}
    subject.note_inputs(padded)
    out = subject.run(padded)
    for row, side in enumerate(("on the left", "on the right", "within")):
        real = per_token(out)[row, padded["mask"][row]]
        subject.expect_equal(real, per_token(expected)[0], f"a row padded {side} differs")
        if out.logits.ndim == 2:
            subject.expect_equal(out.logits[row], expected.logits[0], f"the logits of a row padded {side} differ")

    if out.aux_loss is not None:
        refilled = subject.run(padded | {"inputs": (padded["inputs"] + ~padded["mask"]) % VOCABULARY})
        assert refilled.aux_loss is not None
        subject.expect_equal(refilled.aux_loss, out.aux_loss, "with other tokens as padding, aux_loss differs")
    if subject.pools:
        return
    other, packed = subject.inputs(1, length // 2 + 1, seed=1), {}
    for name in alone:
        packed[name] = torch.cat([other[name], alone[name]], 1)
        ids = [torch.full_like(other[name], 7), torch.full_like(alone[name], 3)]
        packed[_argument(name, "documents")] = torch.cat(ids, 1)
    subject.note_inputs(packed)
    apart = torch.cat([per_token(subject.run(other)), per_token(expected)], 1)
    subject.expect_equal(per_token(subject.run(packed)), apart, "packed documents differ from the same documents alone")


def _with_the_rest_changed(subject: Subject, inputs: dict[str, Any]) -> None:
    """For a model that draws noise, which would differ if the shapes did, or whose tokens compete within a row."""
    watched = inputs["mask"] & (torch.arange(ROWS, device=subject.device) == ROWS - 1)[:, None]
    if "documents" in inputs and not subject.looks_ahead:
        watched &= inputs["documents"] == inputs["documents"][:, -1:]
    kept = "row" if subject.looks_ahead else "document"
    subject.note_inputs(inputs, f"then with every token changed but those of the last {kept}")
    if watched.any():
        unmoved_by(subject, inputs, subject.run(inputs), ~watched, f"the last {kept}'s outputs move")


def padded_and_packed(subject: Subject, inputs: dict[str, Any]) -> dict[str, Any]:
    """Three rows of tokens with padding on each side and within, documents, and marks where a pattern reads them."""
    ragged = dict(inputs)
    for (name, tokens), stack in zip(inputs.items(), reversed(subject.model.stacks), strict=False):
        length = tokens.shape[1]
        columns = torch.arange(length, device=tokens.device)
        masks = [columns >= length // 3, columns <= length // 2, columns % 5 != 2]
        ragged[_argument(name, "mask")] = torch.stack(masks)
        if not subject.pools:
            quarter = columns * 4 // length
            ragged[_argument(name, "documents")] = torch.stack([torch.zeros_like(columns), quarter, quarter // 3])
        if stack.reads_marks:
            marks = [columns % 97 == 4, columns == 0, columns == length // 2]
            ragged[_argument(name, "global_mask")] = torch.stack(marks)
    return ragged


def _argument(name: str, fact: str) -> str:
    """The name of the argument that holds `fact`, such as the mask, for "inputs" or for "source"."""
    return fact if name == "inputs" else f"source_{fact}"
