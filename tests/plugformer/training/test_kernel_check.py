"""The check of the fast paths before a run, on a CPU with planted faults. test_stepping_aside.py has CUDA's paths."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import plugformer
from plugformer.components import fast_paths
from plugformer.components.fast_paths import allowed, self_checking
from plugformer.components.scans import Chunked
from plugformer.tasks.loss import token_loss
from plugformer.training.devices.hardware import Hardware
from plugformer.training.devices.parallel import Ranks
from plugformer.training.loop import train
from plugformer.training.trainer import Trainer
from support import faulty_backends
from support.faulty_backends import Planted
from support.runs import job, prose, reviews, table, write

COPY = ("task=copy", "train.batch_size=2", "train.steps=3", "train.length=8")
pytestmark = pytest.mark.usefixtures("registry")


def checked(*overrides):
    """What became of each fast path."""
    trainer = Trainer(job(*overrides))
    with fast_paths.restoring():
        trainer.preflight()
    return trainer.fast_paths


def set_aside(*overrides):
    with pytest.warns(plugformer.PluginWarning, match="This run does without") as caught:
        found = checked(*overrides)
    assert len(caught) == 1
    return {path: outcome for path, outcome in found.items() if outcome != "passed"}


def plant(name, wanted=lambda request: True, change=lambda out: 1.2 * out, preference=99):
    """A backend that `auto` takes for the `wanted` requests."""

    class Faulty(Planted):
        def preference(self, request):
            return preference if wanted(request) else -1

        def attend(self, request, exact, *inputs):
            return change(exact(*inputs))

    plugformer.register("backend", name, Faulty)


def raising(error):
    def change(out):
        raise error

    return change


@pytest.fixture
def classify(tmp_path):
    return "task=classify", "data=tsv", f"data.path={table(tmp_path / 'a.tsv', [('text', 'label'), *reviews()])}"


@pytest.mark.parametrize(
    ("fault", "overrides", "what"),
    [
        ("InBfloat16", ("precision=bf16",), "the output is off by 6"),
        ("LastQuery", ("attention=gqa", "attention.kv_heads=1", "train.length=65"), "65 queries.* the output"),
        ("KeyGradient", (), "the gradient of the keys"),
        ("BiasGradient", ("positional=t5",), "the gradient of the bias's weight 0"),
    ],
)
def test_a_named_backend_that_differs_stops_the_run(fault, overrides, what, monkeypatch, tmp_path):
    plugformer.register("backend", "faulty", getattr(faulty_backends, fault))
    its_job = job(*COPY, "backend=faulty", *overrides)
    monkeypatch.setattr(Hardware, "cuda", True)
    monkeypatch.setattr(Hardware, "move", lambda self, batch: batch)
    for promise in ("graph_safe", "prefetch_safe"):  # either would reach for the card
        monkeypatch.setattr(type(its_job.task), promise, False)
    with pytest.raises(plugformer.BackendError, match=f"(?s)planted: {fault}.*decoder.layers.0.*{what}"):
        train(its_job, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_under_auto_each_that_fails_gives_way_to_the_next_best():
    plant("wrong", preference=99)
    plant("undefined", change=lambda out: out * torch.nan, preference=98)
    plant("broken", change=raising(RuntimeError("no kernel image")), preference=97)
    plant("unreached", preference=1)
    found = set_aside(*COPY)
    assert list(found) == ["backend=wrong", "backend=undefined", "backend=broken"]
    assert "decoder.layers.0, with 8 queries and 8 keys in float32, the output is off by" in found["backend=wrong"]
    assert "the output is not finite" in found["backend=undefined"]
    assert "it raised RuntimeError: no kernel image" in found["backend=broken"]


def test_a_path_inside_a_named_backend_steps_aside():
    plant("mine", change=lambda out: 1.2 * out if allowed("my shortcut") else out)
    assert list(set_aside(*COPY, "backend=mine")) == ["my shortcut"]


def test_running_out_of_memory_is_no_fault_of_the_kernel():
    plant("large", change=raising(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        checked(*COPY)


def test_a_part_that_raises_on_inputs_which_the_run_may_never_meet_turns_nothing_off(classify):
    class Short(plugformer.Pattern):
        def allows(self, query, key):
            assert key.numel() < 128
            return key >= 0

    plugformer.register("pattern", "short", Short)
    assert set(checked(*classify, "pattern=short", "train.batch_size=2", "train.length=128").values()) == {"passed"}


TRAINING_ALONE = {
    "gradients": (lambda request: request.gradients, ()),
    "dropout": (lambda request: request.dropout > 0, ("attention.dropout=0.1",)),
    "compiled": (lambda request: torch.compiler.is_compiling(), ("compile=true",)),
}


@pytest.mark.parametrize("case", TRAINING_ALONE)
def test_it_is_the_kernel_of_training_that_is_compared(case, monkeypatch):
    monkeypatch.setattr("plugformer.training.trainer.warm_up", lambda *arguments: {})  # on a card it follows the check
    wanted, overrides = TRAINING_ALONE[case]
    plant("faulty", wanted)
    assert list(set_aside(*COPY, *overrides)) == ["backend=faulty"]
    assert checked(*COPY, *overrides, "train.steps=0") == {"backend=flash": "passed"}


def test_so_it_is_inside_a_backend_that_has_another_kernel_for_dropout():
    class Two(Planted):
        def attend(self, request, exact, *inputs):
            return exact(*inputs) * (1.2 if request.dropout and allowed("the kernel for dropout") else 1)

    plugformer.register("backend", "two", Two)
    assert list(set_aside(*COPY, "backend=two", "attention.dropout=0.1")) == ["the kernel for dropout"]


def test_so_it_is_where_cross_attention_alone_has_dropout():
    plant("faulty", lambda request: request.dropout > 0 and request.sight.offset is None)
    run = ("task=reverse", "train.batch_size=2", "decoder.cross_attention.dropout=0.1")
    assert list(set_aside(*run)) == ["backend=faulty"]


@pytest.mark.parametrize("learned", ["captured", "data"])
def test_so_it_is_with_a_rule_that_learns(learned):
    class Tempered(plugformer.Modifier):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))

        def modify_scores(self, x, context):
            if learned == "captured":
                return plugformer.ScoreMod(lambda score, query, key: score * self.gain)
            return plugformer.ScoreMod(lambda score, query, key: score * query["gain"], {"gain": 1 * self.gain})

    class Detaching(Planted):
        opts_in = frozenset({"score_mod"})

        def preference(self, request):
            return 99 if request.score_mod.captures_gradients == (learned == "captured") else -1

        def plan(self, request):
            kernel = super().plan(replace(request, score_mod=request.score_mod.map(torch.detach, torch.detach)))
            return lambda *inputs: kernel(*inputs) * (1.2 if learned == "captured" else 1)

        def attend(self, request, exact, *inputs):
            return exact(*inputs)

    plugformer.register("modifier", "tempered", Tempered)
    plugformer.register("backend", "detaching", Detaching)
    assert list(set_aside(*COPY, "modifiers.tempered=true")) == ["backend=detaching"]


class ForwardOnly(Chunked):
    def declines(self, recurrence):
        return "it has no backward pass" if torch.is_grad_enabled() and recurrence.value.requires_grad else None

    def preference(self, recurrence):
        return 99

    def __call__(self, recurrence):
        assert self.declines(recurrence) is None
        return super().__call__(recurrence)


class WrongGradient(Chunked):
    def preference(self, recurrence):
        return 98

    def __call__(self, recurrence):
        return super().__call__(replace(recurrence, value=1.2 * recurrence.value - 0.2 * recurrence.value.detach()))


@pytest.mark.parametrize("mixer", ["mamba2", "gated_delta"])
def test_a_scan_is_chosen_for_gradients_before_it_is_differentiated(mixer):
    plugformer.register("scan", "forward_only", ForwardOnly)
    assert checked(*COPY, f"attention={mixer}") == {"kernel=chunked": "passed", "kernel=forward_only": "passed"}
    plugformer.register("scan", "wrong", WrongGradient)
    assert "the gradient of value is off by 20" in set_aside(*COPY, f"attention={mixer}")["kernel=wrong"]
    with pytest.raises(plugformer.BackendError, match="`kernel=wrong` differs"):
        checked(*COPY, f"attention={mixer}", "attention.kernel=wrong")


def test_the_scans_law_does_not_differentiate_what_was_declined():
    plugformer.register("scan", "forward_only", ForwardOnly)
    (law,) = plugformer.conformance.checks("scan=forward_only")
    assert "it has no backward pass" in law.run()


def has_padding(request):
    return request.sight.keys.mask is not None


LATER = {
    "padding": (has_padding, ("train.batch_size=1",)),
    "no padding": (lambda request: not has_padding(request), ("train.batch_size=8",)),
    "a long row": (lambda request: request.gradients and request.sight.keys.length > 200, ("train.length=300",)),
}


@pytest.mark.parametrize("case", LATER)
def test_a_kernel_that_only_later_batches_reach_is_compared(case, classify):
    wanted, overrides = LATER[case]
    plant("faulty", wanted)
    assert list(set_aside(*classify, *overrides)) == ["backend=faulty"]


def test_so_is_one_for_the_lengths_of_the_last_validation():
    plant("faulty", lambda request: request.sight.keys.length == 40)
    assert list(set_aside(*COPY, "eval.lengths=[40]")) == ["backend=faulty"]


def test_a_kernel_that_ignores_documents_is_found_though_the_first_batch_has_one_to_a_row(tmp_path):
    class Unpacked(Planted):
        def preference(self, request):
            return 99

        def plan(self, request):
            span = request.sight.keys
            columns = torch.arange(span.length)[None]
            whole = replace(span, order=columns, documents=None)
            return super().plan(replace(request, sight=replace(request.sight, queries=whole, keys=whole)))

        def attend(self, request, exact, *inputs):
            return exact(*inputs)

    for index in range(10):
        write(tmp_path / f"{index}.txt", prose(500, index))
    run = ("task=lm", "data=text", f"data.path={tmp_path}", "train.length=16", "train.batch_size=2")
    documents = Trainer(job(*run))._batch(0)["documents"]
    assert (documents == documents[:, :1]).all()
    plugformer.register("backend", "unpacked", Unpacked)
    assert list(set_aside(*run)) == ["backend=unpacked"]


@pytest.mark.parametrize(
    ("fast", "what"),
    [
        (lambda x, weight: torch.cat([x @ weight.T, x @ weight.T])[: len(x)], None),
        (lambda x, weight: x @ weight.T.roll(1, 0), "the output is off"),
        (lambda x, weight: x @ weight.T.detach(), "the gradient of `weight` is off by 100"),
    ],
)
def test_a_self_checking_function_is_compared_though_its_weight_starts_at_zero(fast, what):
    @self_checking()
    def product(x, weight):
        return fast(x, weight) if allowed("the shortcut") else x @ weight.T

    class Zero(plugformer.FeedForward):
        def __init__(self, dim):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(dim, dim))

        def forward(self, x, context=None):
            return product(x, 0 * self.weight)

    plugformer.register("feedforward", "zero", Zero)
    run = (*COPY, "feedforward=zero", "precision=bf16")
    assert (what or "passed") in (set_aside(*run) if what else checked(*run))["the shortcut"]


def test_the_gradient_of_a_frozen_weight_is_not_made():
    wanted = set()

    @self_checking()
    def product(x, weight):
        wanted.add((x.requires_grad, weight.requires_grad))
        return x @ weight.T if allowed("the shortcut") else (weight @ x.mT).mT

    class Frozen(plugformer.FeedForward):
        def __init__(self, dim):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(dim), requires_grad=False)

        def forward(self, x, context=None):
            return product(x, self.weight)

    plugformer.register("feedforward", "frozen", Frozen)
    assert checked(*COPY, "feedforward=frozen")["the shortcut"] == "passed"
    assert wanted == {(False, False), (True, False)}


def test_what_another_rank_turned_off_is_off_here_and_the_next_best_is_compared(monkeypatch):
    plant("right_here", change=lambda out: out)
    plant("next", preference=98)
    monkeypatch.setattr(Ranks, "merge", lambda self, values: {"backend=right_here": "On rank 1."} | values)
    assert list(set_aside(*COPY)) == ["backend=right_here", "backend=next"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "overrides",
    [
        ("task=reverse", "model=t5", "backend=rounding"),
        ("task=copy", "train.length=300", "modifiers.soft_cap=true", "pattern=local", "attention=mla"),
        ("task=copy", "train.length=2", "positional=t5", "backend=rounding", "train.accumulate=2"),
        ("task=copy", "train.length=70", "attention.dropout=0.5", "feedforward=moe"),
    ],
    ids=" ".join,
)
def test_rounding_turns_nothing_off_and_the_check_leaves_no_trace(overrides, precision, ideas, device):
    plugformer.register("backend", "rounding", faulty_backends.Rounding)
    its_job = job("train.batch_size=2", f"precision={precision}", *overrides)
    tf32 = precision == "fp32" and "backend=rounding" in overrides
    trainer = Trainer(replace(its_job, hardware=replace(its_job.hardware, device=device, tf32=tf32)))
    before, noise = list(trainer.model.stacks[-1].visits), generators(device)
    for scale in (1, 30):  # as new, and with scores far larger than training gives
        for weight in trainer.model.parameters():
            weight.data.mul_(scale if weight.ndim > 1 else 1)
        state = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
        trainer.preflight()
        assert not fast_paths.turned_off()
        assert all(torch.equal(tensor, state[name]) for name, tensor in trainer.model.state_dict().items())
    assert all(now is then for now, then in zip(trainer.model.stacks[-1].visits, before, strict=True))
    assert trainer.model.training
    assert generators(device) == noise
    assert all(weight.grad is None for weight in trainer.model.parameters())


def generators(device):
    return torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist() if device.type == "cuda" else None


def test_a_task_may_differentiate_its_loss_and_count_its_training_calls():
    class Penalised(type(job(*COPY).task)):
        calls = 0

        def loss(self, model, batch):
            self.calls += torch.is_grad_enabled()
            out = model(batch["inputs"])
            loss = token_loss(out, batch)
            if not torch.is_grad_enabled():
                return loss
            (slope,) = torch.autograd.grad(loss.total, out.hidden, create_graph=True)
            return replace(loss, auxiliary=slope.square().mean())

    plugformer.register("task", "penalised", Penalised)
    trainer = Trainer(job("task=penalised", *COPY[1:]))
    with fast_paths.restoring():
        trainer.preflight()
    trainer.step(0)
    assert (trainer.fast_paths, trainer.job.task.calls) == ({"backend=flash": "passed"}, 1)
