"""Packed documents, padding and sliding windows in variable-length FlashAttention."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import plugformer
from plugformer import component
from plugformer.components import fast_paths
from plugformer.components.kernels.tiling import bounds_from_shape
from plugformer.components.modes import moved
from plugformer.components.patterns import Local
from plugformer.plugins.flash import varlen
from plugformer.training.compiling import CompiledModel
from plugformer.training.devices.activation_checkpointing import recompute_layers
from plugformer.training.trainer import Trainer
from support import assert_close, gradients_of, small, tokens
from support.attention import attend, backend, request
from support.runs import job, prose, write
from support.waits import waits_raising

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="it needs Ampere"
    ),
]
VARLEN = "flash: variable-length FlashAttention"
CUDA = torch.device("cuda")
DOCUMENTS = torch.tensor([[0, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0, 0], [0, 0, 3, 3, 3, 3, 3, 3, 3, 3, 5, 5]])
MASK = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0]])
LAYOUTS = {
    "documents": {"documents": DOCUMENTS},
    "one row of ids": {"documents": DOCUMENTS[1]},
    "single tokens": {"documents": torch.arange(12)},
    "padding": {"mask": MASK},
    "an empty row": {"mask": MASK * torch.tensor([[0], [1]])},
    "both": {"documents": DOCUMENTS, "mask": MASK},
    "padding between documents": {"documents": DOCUMENTS, "mask": (DOCUMENTS != 3)},
    "positions": {"documents": DOCUMENTS, "positions": torch.arange(12) * 5},
}


def window(size):
    return component("pattern", "local", window=size)


def inputs_of(length=12, key_heads=2, widths=(16, 16), dtype=torch.float16, rows=2):
    shapes = [(4, widths[0]), (key_heads, widths[0]), (key_heads, widths[1])]
    tensors = (torch.randn(rows, heads, length, width).to(CUDA, dtype) for heads, width in shapes)
    return [tensor.requires_grad_() for tensor in tensors]


def kernel_for(inputs, **described):
    return backend("auto").kernel_name(request(*inputs, **described))


def assert_equals_reference(inputs, name="auto", **described):
    def results(out):
        return [out, *torch.autograd.grad(out.float().sin().sum(), inputs)]

    actual, expected = (results(attend(each, *inputs, **described)) for each in (name, "reference"))
    scale = max(float(tensor.detach().abs().max()) for tensor in expected)  # a lone token's query has no gradient
    for found, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=4e-3 * scale)


@pytest.mark.ci
@pytest.mark.parametrize("layout", LAYOUTS)
def test_documents_and_padding_give_what_reference_gives(layout):
    for causal, pattern in product((True, False), (None, window(3))):
        inputs, described = inputs_of(), {"causal": causal, "pattern": pattern, **LAYOUTS[layout]}
        assert kernel_for(inputs, **described) == VARLEN
        assert_equals_reference(inputs, **described)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("size", [1, 2, 5, 6, 7, 2**31 - 1])
def test_a_window_ends_where_the_pattern_does(size, causal):
    """With equal scores and one-hot values, the output shows which keys each query sees."""
    zeros = torch.zeros(1, 1, 6, 6, device=CUDA, dtype=torch.float16)
    inputs = zeros, zeros, torch.eye(6).to(zeros)[None, None]
    assert kernel_for(inputs, causal=causal, pattern=window(size)) == VARLEN
    seen = attend("flash", *inputs, causal=causal, pattern=window(size))[0, 0] > 0
    assert seen.tolist() == [[abs(q - k) < size and (k <= q or not causal) for k in range(6)] for q in range(6)]


@pytest.mark.parametrize(("key_heads", "widths"), [(4, (16, 16)), (1, (12, 12)), (2, (24, 8)), (2, (8, 20))])
def test_heads_may_be_grouped_and_of_any_width(key_heads, widths):
    inputs = inputs_of(12, key_heads, widths)
    assert kernel_for(inputs, documents=DOCUMENTS) == VARLEN
    assert_equals_reference(inputs, documents=DOCUMENTS)


def test_slices_of_a_wider_projection_are_aligned_first():
    assert_equals_reference([x[..., 3:11] for x in inputs_of(widths=(13, 13), rows=1)], pattern=window(3))


def test_auto_prefers_it_to_sparse_at_any_length():
    inputs = inputs_of(1024)
    assert kernel_for(inputs, pattern=window(64)) == VARLEN
    assert kernel_for(inputs, documents=torch.arange(1024) // 100) == VARLEN
    assert kernel_for(inputs).startswith("flash: fused FlashAttention")


class Neighbours(plugformer.Pattern):
    fills_reach = True

    def allows(self, query, key):
        return (query - key).abs() <= 2

    def reach(self):
        return plugformer.Reach(2)


class EvenKeys(Local):
    def allows(self, query, key):
        return super().allows(query, key) & (key % 2 == 0)


def test_a_plugins_window_gets_it_too():
    assert kernel_for(inputs_of(), pattern=Neighbours()) == VARLEN
    assert_equals_reference(inputs_of(), pattern=Neighbours())


@pytest.mark.parametrize(
    "described",
    [
        lambda: {"pattern": EvenKeys(window=4)},
        lambda: {"pattern": component("pattern", "dilated", window=3), "documents": DOCUMENTS},
        lambda: {"pattern": component("pattern", "longformer", window=3)},
        lambda: {"pattern": window(3), "mask": torch.arange(12) != 5},
        lambda: {"pattern": window(3), "mask": MASK.to(CUDA)},
        lambda: {"pattern": window(3), "documents": DOCUMENTS.to(CUDA)},
        lambda: {"documents": DOCUMENTS, "mask": MASK.to(CUDA)},
        lambda: {"documents": DOCUMENTS, "positional": component("positional", "alibi", heads=4).to(CUDA)},
    ],
    ids=["subclass", "dilated", "global", "split", "unknown mask", "unknown ids", "half known", "bias"],
)
def test_what_it_cannot_express_goes_elsewhere(described):
    assert kernel_for(inputs_of(), **described()) != VARLEN
    assert_equals_reference(inputs_of(), **described())


def test_it_steps_aside_for_what_its_kernel_lacks_and_when_it_is_turned_off():
    query, key, value = inputs = inputs_of()
    described = {"documents": DOCUMENTS, "pattern": window(3)}
    asked = request(*inputs, **described)
    assert varlen.serves(asked)
    for change in ({"dropout": 0.1}, {"dtype": torch.float32}, {"return_lse": True}):
        assert not varlen.serves(replace(asked, **change))
    assert kernel_for((query[:, :, -4:], key, value), **described) != VARLEN
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert not varlen.serves(asked)
    with fast_paths.restoring():
        fast_paths.turn_off({varlen.NAME: "for a test"})
        assert not varlen.serves(asked)


@pytest.mark.parametrize(
    ("rows", "length", "document", "serves"),
    [(1, 512, 1, True), (4, 4096, 16, True), (4, 4096, 15, False), (255, 4096, 16, True), (256, 4096, 16, False)],
)
def test_the_number_of_sequences_stays_within_the_workspace_and_one_launch(rows, length, document, serves):
    x = torch.empty((), device=CUDA, dtype=torch.float16).expand(rows, 1, length, 8)
    assert varlen.serves(request(x, x, x, documents=torch.arange(length) // document)) == serves


@pytest.mark.parametrize("layout", ["documents", "padding"])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("size", [None, 20])
def test_without_it_strips_leave_out_only_what_lies_beyond_a_sequence_or_its_window(layout, causal, size):
    """A sequence of 100 tokens ends on the first query of the second strip."""
    columns = torch.arange(600)
    given = (
        {"documents": (columns + 43) // 100} if layout == "documents" else {"mask": (columns > 156) & (columns < 257)}
    )
    described = {"causal": causal, "pattern": size and window(size), **given}
    inputs = inputs_of(600, dtype=torch.float32, rows=1)
    assert not varlen.serves(request(*inputs, **described))
    assert_equals_reference(inputs, "flash", **described)
    farthest = size - 1 if size else {"documents": 99, "padding": 342}[layout]
    assert bounds_from_shape(request(*inputs, **described), 256)[2][2] == 512 - farthest


@pytest.mark.parametrize("size", [None, 20])
def test_long_packed_rows_with_dropout_take_no_wait(size):
    inputs = [x[:, :1] for x in inputs_of(4352, widths=(8, 8), rows=1)]
    with waits_raising():
        out = attend("auto", *inputs, dropout=0.1, documents=torch.arange(4352) // 50, pattern=size and window(size))
        out.sum().backward()


def test_it_never_gives_pytorch_the_arguments_for_which_that_takes_cudnn(monkeypatch):
    """cuDNN would plan anew for each batch's number of documents."""
    if torch.__version__ < "2.14":
        pytest.skip("it never takes cuDNN")
    monkeypatch.setattr("torch.nn.attention.varlen._should_use_cudnn", lambda device: True)
    monkeypatch.setattr(torch.ops.aten, "_cudnn_attention_forward", None)
    assert_equals_reference(inputs_of(200, 4), causal=False, documents=torch.arange(200) // 150)


def logits_and_gradients(model, *given, forward=None, **named):
    with torch.autocast("cuda", torch.float16):
        out = (forward or model)(*given, **named)
    return out, gradients_of(out.logits.float().sin().sum(), model)


@pytest.mark.parametrize(
    "overrides",
    [
        ("attention=gqa", "layers.1.pattern=local", "layers.1.pattern.window=3"),
        ("architecture=encoder_only",),
        ("attention=mla",),
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_users_own_step_never_waits_wherever_the_ids_are(overrides, checkpointed):
    model, plain = (small(*overrides, f"backend={name}").to(CUDA) for name in ("auto", "reference"))
    if checkpointed:
        recompute_layers(model)
    inputs = tokens(2, 12).to(CUDA)
    expected, expected_gradients = logits_and_gradients(plain, inputs=inputs, mask=MASK, documents=DOCUMENTS)
    for place in ("cpu", "cuda"):
        given = {"inputs": inputs, "mask": MASK.to(place), "documents": DOCUMENTS.to(place)}
        logits_and_gradients(model, **given)
        with waits_raising():
            out, gradients = logits_and_gradients(model, **given)
        assert (set(out.kernels.values()) == {VARLEN}) == (place == "cpu")
        assert_close(out.logits, expected.logits, 1e-2)
        assert_close(gradients, expected_gradients, 1e-2)


def test_ids_that_were_changed_on_the_device_are_not_taken_from_the_hosts_copy():
    inputs, documents = inputs_of(), moved(DOCUMENTS, CUDA)
    assert kernel_for(inputs, documents=documents) == VARLEN
    assert_equals_reference(inputs, documents=documents.copy_(DOCUMENTS.flip(1)))


def test_a_captured_graph_is_right_for_other_documents():
    query, key, value = (x.detach() for x in inputs_of())
    documents, graph = moved(DOCUMENTS, CUDA), torch.cuda.CUDAGraph()
    attend("flash", query, key, value, documents=documents.clone())
    with torch.cuda.graph(graph):
        out = attend("flash", query, key, value, documents=documents)
    documents.copy_(DOCUMENTS.flip(1))
    graph.replay()
    assert_close(out, attend("reference", query, key, value, documents=documents), 4e-3)


@pytest.fixture
def lines(tmp_path):
    text = "\n".join(prose(2 + line % 7, seed=line) for line in range(300))
    data = "data=text", f"data.path={write(tmp_path / 'lines.txt', text)}", "data.documents=line"
    return *data, "device=cuda", "train.batch_size=2", "train.length=48"


@pytest.mark.ci
def test_the_trainer_packs_through_it_and_never_waits(lines):
    trainer = Trainer(job(*lines))
    trainer.step(0)
    with waits_raising():
        loss = trainer.step(1)
    assert loss.isfinite()
    assert trainer.kernels == [VARLEN]


def test_describe_names_it(lines, cli):
    assert VARLEN in cli("describe", "depth=1", *lines).out


@pytest.fixture
def traced_only(monkeypatch):
    """torch.compile traces both passes, and builds no kernels."""
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_one_compiled_graph_serves_any_number_of_documents(padded, checkpointed, traced_only):
    overrides = "attention=gqa", "layers.1.pattern=local", "layers.1.pattern.window=3"
    model, plain = (small(*overrides, f"backend={name}").to(CUDA) for name in ("auto", "reference"))
    if checkpointed:
        recompute_layers(model)
    forward = CompiledModel(model, "documents", fullgraph=not checkpointed)
    given = [tokens(2, 12).to(CUDA), *([moved(MASK.bool(), CUDA)] if padded else [])]
    for step, size in enumerate((5, 3, 12, 1, 2)):
        documents = moved((torch.arange(12) // size).repeat(2, 1), CUDA)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out, gradients = logits_and_gradients(model, *given, documents=documents, forward=forward)
        expected, expected_gradients = logits_and_gradients(plain, *given, documents=documents)
        assert set(out.kernels.values()) == {VARLEN}
        assert_close(out.logits, expected.logits, 1e-2)
        assert_close(gradients, expected_gradients, 1e-2)


@pytest.mark.slow
def test_a_second_graph_serves_padded_batches_of_any_length(traced_only):
    overrides = "architecture=encoder_only", "layers.1.pattern=local", "layers.1.pattern.window=8"
    model, plain = (small(*overrides, f"backend={name}").to(CUDA) for name in ("auto", "reference"))
    forward = CompiledModel(model, "lengths")
    for step, length in enumerate((12, 11, 5, 20)):
        mask = torch.arange(length) < torch.tensor([[length], [3]])
        given = tokens(2, length).to(CUDA), moved(mask, CUDA)
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            out, gradients = logits_and_gradients(model, *given, forward=forward)
        assert set(out.kernels.values()) == {VARLEN}
        assert_close(gradients, logits_and_gradients(plain, *given)[1], 1e-2)
