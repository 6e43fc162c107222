"""The flash backend's plain matmuls for short sequences, against the reference backend."""

import pytest
import torch

from plugformer.plugins.flash import short
from support import assert_close, gradients_of, small, tokens

LENGTH = 70
"""More than one strip, and not a whole number of them."""
COLUMNS = torch.arange(LENGTH)
PADDED = {"mask": torch.stack([COLUMNS >= 66, COLUMNS < 50])}
PACKED = {"documents": torch.stack([COLUMNS // 25, COLUMNS // 67])}


def model(*overrides):
    return small("dim=32", "heads=2", *overrides)


@pytest.mark.parametrize("inputs", [{}, PADDED, PACKED], ids=["plain", "padded", "packed"])
@pytest.mark.parametrize(
    "overrides",
    [
        "positional=rope",
        "positional=alibi attention=mqa",
        "positional=t5 pattern=local pattern.window=5",
        "architecture=encoder_only",
        "architecture=encoder_only positional=t5 pattern=local pattern.window=5",
        "attention=mla",
    ],
)
def test_logits_and_gradients_are_the_formulas(overrides, inputs):
    x, found = tokens(2, LENGTH), []
    for backend in ("reference", "flash"):
        out = (its := model(*overrides.split(), f"backend={backend}").double())(x, **inputs)
        found.append((out.logits, gradients_of(out.logits.square().sum(), its)))
    assert set(out.kernels.values()) == {f"flash: {short.NAME}"}
    for expected, actual in zip(*found, strict=True):
        assert_close(actual, expected, 1e-10)


def test_cross_attention_reads_a_padded_source_of_another_length():
    x, source, found = tokens(2, 40), tokens(2, LENGTH), []
    for backend in ("reference", "flash"):
        its = model("architecture=encoder_decoder", f"backend={backend}")
        out = its(x, source=source, source_mask=PADDED["mask"])
        found.append((out.logits, gradients_of(out.logits.square().sum(), its)))
    assert set(out.kernels.values()) == {f"flash: {short.NAME}"}
    for expected, actual in zip(*found, strict=True):
        assert_close(actual, expected)


def test_a_cached_chunk_continues_the_sequence():
    its, x = model("backend=flash"), tokens(2, 110)
    cache = its.new_cache(2, 110)
    chunks = [its(part, cache=cache) for part in x.split([40, 70], 1)]
    assert set(chunks[1].kernels.values()) == {f"flash: {short.NAME}"}
    assert_close(torch.cat([chunk.logits for chunk in chunks], 1), model("backend=reference")(x).logits)


@pytest.mark.parametrize(
    ("overrides", "length", "gradients"),
    [([], 129, True), (["dim=128"], 257, True), ([], LENGTH, False), (["attention.dropout=0.1"], LENGTH, True)],
    ids=["long for its heads", "long", "no backward pass", "dropout"],
)
def test_no_weights_are_kept_where_that_would_not_pay(overrides, length, gradients):
    with torch.set_grad_enabled(gradients):
        kernels = model("backend=flash", *overrides).train()(tokens(1, length)).kernels
    assert f"flash: {short.NAME}" not in kernels.values()
