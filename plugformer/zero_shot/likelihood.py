"""The log-likelihood of continuations, given their contexts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plugformer.components.architectures import Model
from plugformer.data.tokenizers import keeps_text
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.errors import ConfigError, InputError
from plugformer.utils.batches import map_batches

Ids = tuple[int, ...]


class Request(NamedTuple):
    """What a task asks: the likelihood of `target`, or else up to `generated` tokens. A whole text has no context."""

    task: str
    context: str | None
    target: str
    generated: int | None = None


class Window(NamedTuple):
    """Part of a request: `targets` are what should follow each of its inputs' last positions."""

    request: int
    targets: Ids


def log_likelihoods(
    model: Model, requests: Sequence[tuple[Sequence[int], Sequence[int]]], length: int, tokens_per_pass: int
) -> list[tuple[float, bool]]:
    """For each context and continuation: the log-probability, and whether greedy decoding would give it.

    The model reads at most `length` tokens, so a long context loses its start, and a long continuation is scored in
    pieces. Requests with the same inputs, such as the one-token answers to a question, share a row.
    """
    rows: dict[Ids, list[Window]] = {}
    for index, (context, continuation) in enumerate(requests):
        ids = (*context, *continuation)
        for start in range(len(context), len(ids), length):
            stop = min(start + length, len(ids))
            rows.setdefault(ids[max(0, stop - 1 - length) : stop - 1], []).append(Window(index, ids[start:stop]))

    def score(batch: dict[Ids, list[Window]]) -> list[tuple[int, float, bool]]:
        """Each window's request, and its part of that request's answer."""
        windows = [(row, len(inputs), window) for row, inputs in enumerate(batch) for window in batch[inputs]]
        # The row, position and token of each target.
        places = [(row, end - len(w.targets) + i, t) for row, end, w in windows for i, t in enumerate(w.targets)]
        scores, best = _score(model, list(batch), *torch.tensor(places, device=model.device).unbind(1))
        sizes = [len(window.targets) for *_, window in windows]
        parts = zip(windows, scores.split(sizes), best.split(sizes), strict=True)
        return [(window.request, float(each.sum()), bool(agrees.all())) for (*_, window), each, agrees in parts]

    batches = _batches(sorted(rows, key=len, reverse=True), tokens_per_pass)
    totals, greedy = [0.0] * len(requests), [True] * len(requests)
    for parts in map_batches(score, ({inputs: rows[inputs] for inputs in batch} for batch in batches)):
        for request, total, agrees in parts:
            totals[request] += total
            greedy[request] &= agrees
    return list(zip(totals, greedy, strict=True))


def check_room(generated: int, length: int) -> None:
    """Refuse a task whose `generated` tokens would fill the whole context `length`."""
    if generated >= length:
        raise ConfigError(
            f"A task generates {generated} tokens, which leaves its prompt no room in the {length} that the model "
            "reads. Raise eval.harness_length (max_length, in the harness's command), or lower the task's max_gen_toks."
        )


def check_target(tokenizer: Tokenizer, text: str, whole: bool = False) -> None:
    """Refuse a text whose tokens are likelier than it is, since other texts have the same tokens.

    The unknown token stands for many words at once. A `whole` text is scored by the byte, so it must lose nothing.
    """
    unknown = tokenizer.unknown_id
    if unknown is None and not whole:
        return
    tokens = tokenizer.encode(text)
    if unknown is not None and tokens.count(unknown) > text.count(tokenizer.decode([unknown]).strip() or "\0"):
        fault = "reads some of it as its unknown token"
    elif whole and not keeps_text(tokenizer, tokens, text):
        fault = "loses some of it"
    else:
        return
    raise InputError(
        f"A task scores the text {text[:60]!r}, and the tokenizer {fault}, which would raise its likelihood. "
        "Use a model with tokenizer=byte or tokenizer=bpe."
    )


def _batches(longest_first: list[Ids], tokens: int) -> Iterator[list[Ids]]:
    start = 0
    while start < len(longest_first):
        rows = max(1, tokens // len(longest_first[start]))
        yield longest_first[start : start + rows]
        start += rows


def _score(model: Model, batch: list[Ids], rows: Tensor, columns: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Padding on the right needs no mask in a causal model. The head is run only where there is a target."""
    inputs = torch.tensor([[*ids, *[0] * (len(batch[0]) - len(ids))] for ids in batch], device=model.device)
    if model.gives_heads_logits:
        logits = model.head(model(inputs, headless=True).logits[rows, columns][:, None], None)[:, 0]
    else:
        logits = model(inputs).logits[rows, columns]
    logits = logits.float()
    scores = logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)
    return scores.cpu(), (logits.argmax(1) == targets).cpu()
