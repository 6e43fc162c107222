"""The model is an ordinary `nn.Module`: hooks, wrappers and `torch.func` reach every layer, in every path."""

import copy
import io
import random
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune

import plugformer
from plugformer.components.generation import steps
from plugformer.verify.trial import trial_inputs
from support import assert_close, gradients_of, small, tokens
from support.grid import flat, pairwise
from support.parts import Experts
from support.sampling import pick
from support.surgery import (
    SURGERY,
    Adapter,
    AdapterWithWeight,
    every_part,
    greedy_by_full_passes,
    layers_with_weights,
    wrap,
)

TILED = 280
PROMPT = [5, 6, 7]


def paths_through(model):
    """Each way of running it, with the layers that it has no need of."""
    inputs = trial_inputs(model, 2, 6)
    yield "a full pass", lambda: model(**inputs), ("head.",) * model.head.has_own_loss()
    targets = torch.zeros(model(**inputs).logits.shape[:-1], dtype=torch.long)
    yield "the loss", lambda: model(**inputs, targets=targets).loss.backward(), ("head.",) * model.head.has_own_loss()
    if model.causal and model.head.predicts_tokens:
        with model.open_session([PROMPT], 40) as session:
            for _ in range(2):
                # A step that chooses no token skips a block's inner layers.
                skipped = ("encoder.", "cross_attention.key", "cross_attention.value", ".inner.")
                yield (
                    "a step",
                    lambda: session.extend(torch.tensor([1])),
                    skipped + ("head.",) * model.head.has_own_loss(),
                )


def test_a_hook_on_any_layer_with_weights_fires_in_every_path(ideas, tmp_path):
    tried = set()
    for overrides in every_part(tmp_path):
        model, called = small(*overrides, "max_length=64"), set()
        for path, layer in (layers := layers_with_weights(model)).items():
            layer.register_forward_hook(lambda *_, path=path, called=called: called.add(path))
        for name, run, unneeded in paths_through(model):
            called.clear()
            run()
            missed = [path for path in layers.keys() - called if not any(part in path for part in unneeded)]
            assert missed == [] or (name, missed) == ("the loss", ["head"]), (overrides, name)
        tried |= layers.keys()
    assert {"head.output", "decoder.positionals.t5.table", "decoder.layers.0.attention.expand_key"} <= tried


@pytest.mark.parametrize("cls", [Adapter, AdapterWithWeight])
def test_an_adapter_on_any_matrix_equals_its_merged_weights(ideas, tmp_path, cls, thorough, monkeypatch):
    """Code that reads `.weight` fails at once with a plain adapter, so most parts get no replayed step with that."""
    monkeypatch.setattr(steps, "REPLAY_FROM", 2)
    for index, overrides in enumerate(every_part(tmp_path)):
        count = 20 if thorough or index < 2 else 6 if cls is AdapterWithWeight else 2
        model = small(*overrides)
        merged, inputs = copy.deepcopy(model), trial_inputs(model, 2, 6)
        for path, layer in layers_with_weights(model).items():
            if isinstance(layer, nn.Linear | nn.Embedding):
                merged.get_submodule(path).weight.data = wrap(model, path, cls).merged().detach()
        assert_close(model(**inputs).logits, merged(**inputs).logits, 1e-4)
        if model.causal and model.head.predicts_tokens:
            ours, theirs = (each.generate([PROMPT], count)[0] for each in (model, merged))
            assert (ours.tokens, ours.score) == (theirs.tokens, pytest.approx(theirs.score, abs=1e-3)), overrides


def test_the_heads_loss_sees_a_hook_an_adapter_and_a_backward_hook():
    for change in (
        *SURGERY.values(),
        lambda m, path: m.head.output.register_full_backward_hook(lambda m, g, o: (2 * g[0],)),
    ):
        model, x = small("head.bias=true"), tokens(2, 6)
        change(model, "head.output")
        plain = torch.nn.functional.cross_entropy(model(x).logits.flatten(0, 1), x.flatten(), reduction="sum")
        assert_close(gradients_of(model(x, targets=x).loss, model), gradients_of(plain, model))


class Learned(plugformer.Modifier):
    """Its rule reads a parameter and a buffer from `self`."""

    def __init__(self, *, trained: bool = True):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1), requires_grad=trained)

    def modify_scores(self, x, context):
        return plugformer.ScoreMod(lambda score, query, key: (score * self.gain).tanh() * 3)


def functional_gradients(model, x, mask):
    """With other weights than the model's own, which are back in place when the backward pass runs."""
    weights = {name: (1.3 * p).detach().requires_grad_(p.requires_grad) for name, p in model.named_parameters()}
    total = functional_call(model, weights, (x, mask)).logits[mask].sin().sum()
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(total, [w for w in weights.values() if w.requires_grad])]
    )


@pytest.mark.covering(2)
@pytest.mark.parametrize("backend", ["flash", "sparse"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "part", ["positional=t5", "modifiers.learned=true", "modifiers.learned.trained=false", "modifiers.forgetting=true"]
)
def test_hand_written_gradients_use_the_tensors_of_their_forward_pass(ideas, part, padded, backend, device):
    plugformer.register("modifier", "learned", Learned)
    x = tokens(1, TILED).to(device)
    mask = torch.arange(TILED, device=device)[None] >= 3 * padded
    ours, expected = (small(part, f"backend={name}").to(device, torch.float64) for name in (backend, "reference"))
    assert_close(functional_gradients(ours, x, mask), functional_gradients(expected, x, mask))


@pytest.mark.parametrize("length", [6, TILED])
@pytest.mark.parametrize("backend", ["flash", "sparse"])
def test_a_hook_on_the_t5_bias_gets_its_gradient_after_it_is_removed(backend, length, device):
    def gradient(name):
        model = small("positional=t5", f"backend={name}").to(device).requires_grad_(False)
        change = torch.linspace(-1, 1, 128, device=device).view(32, 4).requires_grad_()
        with model.decoder.positionals.t5.table.register_forward_hook(lambda m, x, out: out + change):
            total = model(tokens(1, length).to(device)).logits.sin().sum()
        return torch.autograd.grad(total, change)[0]

    assert_close(gradient(backend), gradient("reference"), 1e-4)


def test_a_t5_bias_that_changes_in_place_before_the_backward_pass_is_noticed():
    model = small("positional=t5")
    total = model(tokens(1, 6)).logits.sum()
    with torch.no_grad():
        model.decoder.positionals.t5.table.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("length", [6, TILED])
@pytest.mark.parametrize("overrides", [(), ("positional=t5",), ("pattern=local", "pattern.window=4", "backend=sparse")])
@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit.script`")
def test_torch_func_works(overrides, length):
    model, x = small(*overrides).double(), tokens(2, length)
    weights, mask = dict(model.named_parameters()), torch.arange(length).expand(2, -1) > 0
    by_rows = torch.vmap(lambda row, real: model(row[None], real[None]))(x, mask)
    assert_close(by_rows.logits[:, 0], model(x, mask).logits)

    def total(weights, x):
        return functional_call(model, weights, (x,)).logits.sin().sum()

    expected = gradients_of(total(weights, x), model)
    assert_close(torch.cat([g.flatten() for g in torch.func.grad(total)(weights, x).values()]), expected)
    each = torch.vmap(torch.func.grad(total), (None, 0))(weights, x[:, None])
    assert_close(torch.cat([g.sum(0).flatten() for g in each.values()]), expected)
    slope = torch.func.jvp(lambda w: total(w, x), (weights,), ({n: torch.ones_like(w) for n, w in weights.items()},))[1]
    assert_close(slope, expected.sum())


@pytest.mark.covering
@pytest.mark.parametrize("length", [6, TILED])
@pytest.mark.parametrize("overrides", [(), ("positional=t5", "pattern=local", "pattern.window=4"), ("model=gpt2",)])
def test_torch_export_works(overrides, length):
    model, x = small(*overrides, "depth=1", "max_length=512"), tokens(2, length, seed=1)
    torch.export.save(torch.export.export(model, (tokens(2, length),)), saved := io.BytesIO())
    saved.seek(0)
    assert_close(torch.export.load(saved).module()(x).logits, model(x).logits)


def test_a_tied_head_and_the_wirings_follow_what_is_swapped_in(tmp_path):
    keys = ("head.tied=true", "positional=t5")
    model, other, x = small(*keys), small(*keys, "seed=1"), tokens(2, 6)
    expected = copy.deepcopy(model)
    expected.embedding.load_state_dict(other.embedding.state_dict())
    expected.decoder.positionals.load_state_dict(other.decoder.positionals.state_dict())
    model.embedding, model.decoder.positionals["t5"] = other.embedding, other.decoder.positionals["t5"]
    plugformer.save(model, tmp_path)
    for each in (model, plugformer.load(tmp_path)):
        assert_close(each(x).logits, expected(x).logits)


@pytest.mark.covering
@pytest.mark.parametrize("path", ["", ".attention", ".attention.modifiers", ".attention.modifiers.forgetting"])
@pytest.mark.parametrize("overrides", [("loops=2",), ("architecture=encoder_decoder", "block=canon")])
def test_a_layer_an_attention_or_a_modifier_that_is_swapped_in_is_the_one_that_runs(ideas, path, overrides, tmp_path):
    keys, path = ("decoder.modifiers.forgetting=true", *overrides), f"decoder.layers.1{path}"
    model, other, expected = small(*keys), small(*keys, "seed=1"), small(*keys)
    expected.get_submodule(path).load_state_dict(other.get_submodule(path).state_dict())
    model.set_submodule(path, other.get_submodule(path))
    assert model.generate([PROMPT], 20)[0].tokens == greedy_by_full_passes(expected, PROMPT, 20)
    inputs = trial_inputs(model, 2, 6)
    assert_close(*(gradients_of(each(**inputs).logits.sin().sum(), each) for each in (model, expected)))
    plugformer.save(model, tmp_path)
    assert_close(plugformer.load(tmp_path)(**inputs).logits, expected(**inputs).logits)


@pytest.mark.parametrize("compiled", [False, True])
def test_modifiers_can_be_added_and_deleted_by_hand(ideas, compiled):
    plain, modified = small(), small("modifiers.forgetting=true")
    plain.load_state_dict(modified.state_dict(), strict=False)
    gaining, losing, x = copy.deepcopy(plain), copy.deepcopy(modified), tokens(2, 6)
    for gainer, loser in zip(gaining.decoder.layers, losing.decoder.layers, strict=True):
        gainer.attention.modifiers = nn.ModuleDict({"forgetting": loser.attention.modifiers.pop("forgetting")})
    for model, expected in ((gaining, modified), (losing, plain)):
        torch.compiler.reset()
        assert_close((torch.compile(model, backend="eager") if compiled else model)(x).logits, expected(x).logits)
        assert model.generate([PROMPT], 20)[0].tokens == greedy_by_full_passes(expected, PROMPT, 20)


def test_a_module_in_a_modifiers_place_that_could_not_act_is_refused(ideas):
    model = small("modifiers.forgetting=true")
    model.decoder.layers[0].attention.modifiers["forgetting"] = nn.Identity()
    with pytest.raises(plugformer.ConfigError, match="replaced by Identity, which would never be called"):
        model(tokens(1, 3))


def test_two_threads_generate_from_a_model_in_training_mode():
    """The first to start finishes while the second is half way."""
    model = small("dropout=0.5")
    expected, results = model.generate([PROMPT], 12)[0].tokens, []
    second_started, first_done = threading.Event(), threading.Event()
    model.train().embedding.eval()

    def second():
        results.append(model.generate([PROMPT], 12, on_tokens=lambda _: (second_started.set(), first_done.wait(60))))

    thread = threading.Thread(target=second)
    results.append(
        model.generate(
            [PROMPT], 12, on_tokens=lambda _: second_started.is_set() or (thread.start(), second_started.wait(60))
        )
    )
    first_done.set()
    thread.join()
    assert [result[0].tokens for result in results] == [expected, expected]
    assert (model.training, model.decoder.dropout.training, model.embedding.training) == (True, True, False)


def _give_other_memory(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.data = theirs.data


MIDWAY = {
    "assign": lambda model, other: model.load_state_dict(other.state_dict(), assign=True),
    "copy": lambda model, other: model.load_state_dict(other.state_dict()),
    "data": _give_other_memory,
    "swap": lambda model, other: setattr(model, "head", other.head),
    "attribute": lambda model, other: setattr(model.decoder.layers[0].attention, "scale", 5.0),
    "hook": lambda model, other: model.head.output.register_forward_hook(lambda m, x, out: -out),
}


@pytest.mark.parametrize("change", MIDWAY)
def test_replayed_steps_notice_a_change_midway(change, monkeypatch, device):
    def generate(when):
        model, other, called = small("attention=mla").to(device), small("attention=mla", "seed=1").to(device), []
        with torch.no_grad():
            for parameter in other.parameters():
                parameter.neg_()

        def on_tokens(tokens):
            called.append(tokens)
            if len(called) == when:
                MIDWAY[change](model, other)

        return model.generate([PROMPT], 40, on_tokens=on_tokens)[0].tokens

    replayed = generate(when=8)
    monkeypatch.setattr(steps, "REPLAY_FROM", 100)
    assert replayed == generate(when=8) != generate(when=None)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.thorough] * (n >= 12)) for n in range(48)])
def test_after_random_surgery_generation_equals_full_passes_and_saving_refuses_or_round_trips(seed, tmp_path, device):
    chance = random.Random(seed)
    architecture = chance.choice(["decoder_only", "encoder_decoder"])
    extras = [key for key in ("head.tied=true", "head.bias=true", "embedding.segments=2") if chance.random() < 0.3]
    model = small(f"architecture={architecture}", *flat(pick(pairwise(architecture), seed)), *extras).to(device)
    plugformer.save(model, tmp_path)
    inputs, surgery = trial_inputs(model, 2, 9), list(SURGERY)[seed % len(SURGERY)]
    before = model(**inputs).logits
    kinds = nn.Linear | nn.Embedding | (nn.Linear if surgery == "wrap" else nn.LayerNorm | nn.RMSNorm)
    SURGERY[surgery](model, chance.choice([path for path, m in model.named_modules() if isinstance(m, kinds)]))

    assert model.generate([PROMPT], 20)[0].tokens == greedy_by_full_passes(model, PROMPT, 20)
    try:
        with warnings.catch_warnings(action="ignore"):
            plugformer.save(model, tmp_path)
    except plugformer.CheckpointError:
        assert surgery not in ("watch", "prune for good")
        expected = before
    else:
        expected = model(**inputs).logits
    assert_close(plugformer.load(tmp_path).to(device)(**inputs).logits, expected)


def test_an_output_that_is_taken_apart_and_rebuilt_keeps_its_counts(registry):
    """DDP and `torch.func` do that."""
    plugformer.register("feedforward", "experts", Experts)
    model = small("feedforward=experts")
    out = torch.vmap(model)(tokens(3, 1, 5))
    assert [owner for owner, _ in out.counts] == [layer.feedforward for layer in model.decoder.layers]
    assert out.counts[0][1]["load"].sum(1).tolist() == [5, 5, 5]


@pytest.mark.parametrize("length", [6, TILED])
@pytest.mark.parametrize(
    ("part", "path", "undo", "without"),
    [
        ("positional=learned", "positionals.learned", lambda m, given, out: given[0], "positional=none"),
        ("positional=rope", "positionals.rope", lambda m, given, out: given[0], "positional=none"),
        ("positional=alibi", "positionals.alibi", lambda m, given, out: 0 * out, "positional=none"),
        ("modifiers.output_gate=true", "layers.0.attention.modifiers.output_gate", lambda m, given, out: given[0], ""),
    ],
)
def test_a_hook_on_a_positional_or_a_modifier_can_undo_it(part, path, undo, without, length):
    model, plain = (small("depth=1", "max_length=300", *keys.split()) for keys in (part, without))
    plain.load_state_dict(model.state_dict(), strict=False)
    model.decoder.get_submodule(path).register_forward_hook(undo)
    assert_close(model(tokens(1, length)).logits, plain(tokens(1, length)).logits)
    assert model.generate([PROMPT], 20)[0].tokens == greedy_by_full_passes(plain, PROMPT, 20)


def test_a_modifiers_own_weight_can_be_pruned():
    model, expected, x = small("modifiers.sinks=true"), small("modifiers.sinks=true"), tokens(1, 5)
    sinks, its_twin = (each.decoder.layers[1].attention.modifiers.sinks for each in (model, expected))
    prune.l1_unstructured(sinks, "logits", 0.5)
    with torch.no_grad():
        its_twin.logits.copy_(2 * sinks.logits)
        sinks.logits_orig.mul_(2)  # as an update would. Only the pruning's hook carries this over to `logits`.
    assert_close(model(x).logits, expected(x).logits)


@pytest.mark.parametrize("overrides", [(), ("model=gpt2",), ("positional=t5",), ("pattern=local", "pattern.window=3")])
def test_torch_export_takes_dynamic_shapes(overrides):
    model, x = small(*overrides, "depth=1"), tokens(3, 11, seed=1)
    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=64)},)
    exported = torch.export.export(model, (tokens(2, 6),), dynamic_shapes=shapes)
    assert_close(exported.module()(x).logits, model(x).logits)


def test_a_stack_that_has_lost_a_layer_says_so():
    model = small()
    del model.decoder.layers[1]
    with pytest.raises(plugformer.ConfigError, match="another depth="):
        model(tokens(1, 3))


@pytest.mark.parametrize(
    "overrides",
    [
        ["attention=lstm", "positional=none", "architecture=encoder_decoder"],
        ["positional=t5", "feedforward=moe", "modifiers.sinks=true", "modifiers.soft_cap=true"],
        ["attention=mla", "positional=sinusoidal", "modifiers.output_gate=true"],
    ],
)
def test_a_hook_on_any_module_but_a_container_fires(overrides):
    model, fired = small(*overrides), set()
    modules = {module for module in model.modules() if not isinstance(module, nn.ModuleDict | nn.ModuleList)}
    for module in modules:
        module.register_forward_hook(lambda module, *_: fired.add(module))
    model(tokens(1, 5), **({"source": tokens(1, 4)} if model.reads_source else {}))
    assert fired == modules
