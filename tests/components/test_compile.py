"""What a GPU needs from the model: one graph, and decoding steps that never wait for the host."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import plugformer
from plugformer.components.generation.steps import replayable
from plugformer.registry.discovery import installed
from support import assert_close, small, tokens

pytestmark = pytest.mark.slow
LOCAL = ("pattern=local", "pattern.window=4")
DECODERS = [(), ("model=gpt2",), ("attention=mla", *LOCAL, "positional=alibi"), ("attention=lstm",), ("model=t5",)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(model):
    """Tracing is the same on every device; generating code for a CPU would add minutes."""
    return torch.compile(model, fullgraph=True, backend="inductor" if model.device.type == "cuda" else "aot_eager")


def source_for(model, rows):
    source = tokens(rows, 5).to(model.device)
    return {"source": source, "source_mask": source > 9} if model.reads_source else {}


@pytest.mark.parametrize(
    ("overrides", "length", "untidy"),
    [
        (("attention=gqa",), 9, False),
        (("model=t5",), 9, True),
        (("model=bert", "attention=lstm"), 3, True),
        (("positional=t5", "backend=flash"), 260, True),
        (("pattern=dilated", "pattern.window=4", "positional=alibi", "backend=sparse"), 260, False),
    ],
)
def test_training_compiles_to_one_graph(overrides, length, untidy, device):
    model, x = small(*overrides, "depth=1").to(device).train(), tokens(2, length).to(device)
    inputs = source_for(model, 2) | ({"mask": x > 9, "documents": (x > 40).cumsum(1)} if untidy else {})
    results = []
    for forward in (compiled(model), model):
        logits = forward(x, **inputs).logits
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        results.append((logits, torch.cat([gradient.flatten() for gradient in gradients])))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@torch.no_grad()
@pytest.mark.parametrize("overrides", DECODERS)
def test_a_static_step_compiles_once(overrides, device):
    model, x = small(*overrides, "depth=1").to(device), tokens(2, 9).to(device)
    cache, step = model.new_cache(2, 9, static=True), compiled(model)
    model(x[:, :3], cache=cache, **source_for(model, 2))
    logits = [step(x[:, 3:4].clone(), cache=cache).logits]
    with torch.compiler.set_stance("fail_on_recompile"):
        logits += [step(token.clone(), cache=cache).logits for token in x[:, 4:].split(1, 1)]
    assert_close(torch.cat(logits, 1), model(x, **source_for(model, 2)).logits[:, 3:])


class Operations(TorchDispatchMode):
    """Each operation, with its tensors' shapes and its other arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert all(t.is_meta for t in args if isinstance(t, torch.Tensor) and t.ndim), f"{func} reads the host"
        self.seen.append(f"{func} {args} {kwargs}")
        return func(*args, **(kwargs or {}))


@torch.no_grad()
@pytest.mark.parametrize("backend", ["flash", "sparse"])
@pytest.mark.parametrize("overrides", DECODERS)
def test_static_steps_read_no_value_and_are_all_the_same_operations(overrides, backend):
    """The meta device has no values to read, and a step that repeats exactly can be replayed as a CUDA graph."""
    model, x = small(*overrides, f"backend={backend}").to("meta"), tokens(2, 3).to("meta")
    cache, steps = model.new_cache(2, 9, static=True), []
    model(x, x > 9, cache=cache, **source_for(model, 2))
    for _ in range(3):
        with Operations() as operations:
            model(x[:, :1], cache=cache)
        steps.append(operations.seen)
    assert len(steps[0]) > 20
    assert steps[0] == steps[1] == steps[2]


def test_only_parts_known_to_be_safe_are_captured():
    class Outside(torch.nn.Identity):
        pass

    model = small()
    assert replayable(model)
    model.decoder.final_norm = Outside()
    assert not replayable(model)
    Outside.graph_safe = True
    assert replayable(model)


def test_a_claim_to_be_safe_is_not_inherited_by_code_that_was_not_seen():
    class Renamed(plugformer.Linear):
        def __init__(self):
            super().__init__(32, 32)

    class Rewritten(Renamed):
        def forward(self, x):
            return x

    model = small()
    for cls, safe in ((Renamed, True), (Rewritten, False)):
        cls.__module__ = "plugformer.lookalike"
        model.decoder.final_norm = cls()
        assert replayable(model) == safe


def test_every_bundled_module_and_backend_makes_that_claim_itself():
    entries = [entry for shelf in installed().components.values() for entry in shelf.values() if entry.origin.bundled]
    replayed = [entry for entry in entries if issubclass(entry.cls, torch.nn.Module | plugformer.Backend)]
    assert len(replayed) > 30
    assert [entry.name for entry in replayed if not entry.declares.graph_safe] == ["moe"]  # it reads its load


def test_documents_may_come_once_the_length_has_become_dynamic():
    model, documents = small("depth=1"), torch.arange(9).expand(2, -1) // 4
    traced = compiled(model)
    traced(tokens(2, 5))
    assert_close(traced(tokens(2, 9), documents=documents).logits, model(tokens(2, 9), documents=documents).logits)
