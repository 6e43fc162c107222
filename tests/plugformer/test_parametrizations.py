"""muP and CompleteP: first weights, updates and multipliers against their formulas, for any part."""

import copy
import json

import pytest
import torch
import transformers
from torch import nn

import plugformer
from plugformer.components.generation.steps import replayable
from plugformer.conformance import LawBroken, checks
from plugformer.training.trainer import Trainer
from support import assert_close, small, tokens
from support.runs import TINY, assert_same_weights, job, trained

MUP = ("parametrization=mup", "parametrization.base_dim=8", "parametrization.base_heads=4")
COMPLETE = ("parametrization=completep", *MUP[1:], "parametrization.base_depth=1")
WIDE = ("dim=256", "heads=16", "depth=2", "parametrization.base_dim=64")


class Plain(plugformer.FeedForward):
    """It knows nothing of parametrizations, and does not even give its layers a role."""

    def __init__(self, dim: int):
        super().__init__()
        self.up, self.down = plugformer.Linear(dim, 2 * dim), plugformer.Linear(2 * dim, dim, std=dim**-0.5)
        self.bias = plugformer.Table(50, dim)

    def forward(self, x, context):
        return self.down(self.up(x).relu()) + self.bias(context.tokens % 50)


class OwnHead(plugformer.Head):
    predicts_tokens = True

    def __init__(self, dim: int, vocab_size: int, embedding, *, tied: bool = False):
        super().__init__()
        self.table, self.out = embedding.table, None if tied else plugformer.Linear(dim, vocab_size)

    def forward(self, hidden, mask):
        return hidden @ self.table().T if self.out is None else self.out(hidden)


@pytest.fixture
def outside(registry):
    plugformer.register("feedforward", "plain", Plain)
    plugformer.register("head", "own", OwnHead)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_at_the_base_size_nothing_changes(workplace, optimizer):
    trained(f"optimizer={optimizer}", "out=standard")
    trained(f"optimizer={optimizer}", "parametrization=mup", "parametrization.base_dim=16", "out=mup")
    base = "parametrization.base_dim=16", "parametrization.base_depth=1"
    trained(f"optimizer={optimizer}", "parametrization=completep", *base, "out=completep")
    assert_same_weights("standard", "mup")
    assert_same_weights("standard", "completep")


@pytest.mark.parametrize("init", [["init=normal"], ["init=fan_in"], ["init=xavier"]])
def test_first_weights_are_the_bases_with_hidden_variances_over_m(outside, init):
    parts = *init, "feedforward=plain", "layers.1.feedforward=moe", "positional=learned", "vocab_size=500"
    base = plugformer.build("dim=64", "heads=4", "depth=2", *parts).state_dict()
    for name, weight in plugformer.build(*WIDE, "parametrization=mup", *parts).state_dict().items():
        hidden = ".layers." in name and ".bias." not in name
        if weight.ndim > 1:
            assert weight.std() / base[name].std() == pytest.approx(0.5 if hidden else 1, rel=0.07), name


def test_completep_has_no_depth_in_its_init():
    given = "init=normal", "init.scale_residual=true", "parametrization=completep", "parametrization.base_depth=2"
    weight = plugformer.build(*given, "depth=8").decoder.layers[0].attention.out.weight
    assert weight.std().item() == pytest.approx(0.02 / 2, rel=0.03)


def settings(*overrides):
    trainer = Trainer(job("task=copy", "train.lr=1", *overrides))
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    return {
        names[parameter].removesuffix(".weight").removeprefix("decoder.layers.0."): (
            (peak, group["weight_decay"], group.get("eps"))
        )
        for group, peak in trainer.optimisation.peaks
        for parameter in group["params"]
    }


def test_adams_settings(outside):
    found = settings(*WIDE, "parametrization=completep", "parametrization.base_depth=1", "feedforward=plain")
    for name in ("attention.query", "attention.out", "feedforward.up", "feedforward.down"):
        assert found[name] == pytest.approx((1 / 4, 0.4, 1e-8 / 8), abs=0)
    assert found["embedding.tokens"] == found["head.output"] == (1, 0.1, 1e-8 / 4)
    assert found["feedforward.bias"] == (1, 0.1, 1e-8 / 8) and found["norms.attention"] == (1, 0, 1e-8 / 8)


def test_a_width_that_is_set_outright_has_grown_and_a_heads_width_has_not(ideas):
    found = settings(*WIDE, "parametrization=mup", "feedforward.hidden=700", "attention=cope")
    assert (found["feedforward.down"][0], found["attention.embeddings"][0]) == (1 / 4, 1)


def test_muons_rate_stays_unless_only_one_side_of_a_matrix_grows():
    found = settings(*WIDE, "parametrization=mup", "optimizer=muon", "feedforward=moe")
    assert found["attention.query"][:2] == found["feedforward.experts.down"][:2] == (2, 0.1)
    assert found["feedforward.router"][:2] == (2 / 4**0.5, 0.1 * 4**0.5)


def multiplied(model, logits, branches=()):
    """A copy of a standard model that has the multipliers written into it."""
    model = copy.deepcopy(model)
    model.head.register_forward_pre_hook(lambda _, given: (given[0] * logits, *given[1:]))
    for layer in model.decoder.layers:
        for name in branches:
            layer.get_submodule(name).register_forward_hook(lambda _, given, out: out / 2)
    return model


@pytest.mark.parametrize(
    ("parts", "branches"),
    [
        ([], ["attention", "feedforward"]),
        (["head.tied=true", "head.bias=true", "block=post_norm"], ["attention", "feedforward"]),
        (["block=sandwich"], ["output_norms.attention", "output_norms.feedforward"]),
        (["feedforward=plain", "head=own"], ["attention", "feedforward"]),
        (["head=own", "head.tied=true"], ["attention", "feedforward"]),
    ],
)
def test_the_forward_pass(outside, device, parts, branches):
    """Heads have grown from 2 to 8 wide, so scores take sqrt(2) / 8."""
    ours, theirs = small(*COMPLETE, *parts), small(*parts, f"attention.scale={2**0.5 / 8}")
    theirs.load_state_dict(ours.state_dict())
    ours, theirs, given = ours.to(device), multiplied(theirs, 1 / 4, branches).to(device), tokens(2, 9).to(device)
    assert_close(ours(given).logits, expected := theirs(given).logits)
    loss = nn.functional.cross_entropy(expected.flatten(0, 1), given.flatten(), reduction="sum")
    assert_close(ours(given, targets=given).loss, loss)


@pytest.mark.parametrize(
    ("overrides", "factor"),
    [
        (["heads=16"], 1),
        (["heads=4"], 1),
        (["heads=4", "parametrization.base_heads=4"], 4**-0.5),
        (["heads=4", "parametrization.base_heads=4", "attention.scale=1"], 1 / 4),
        (["heads=4", "parametrization.base_heads=4", "attention.head_dim=32"], 1),
        (["attention=single_head"], 4**-0.5),
    ],
)
def test_scores_go_by_one_over_the_heads_width(overrides, factor):
    model = plugformer.build(*WIDE, "parametrization=mup", *overrides)
    assert model.decoder.layers[0].attention.parametrized_scale == pytest.approx(factor)


def test_multipliers_keep_the_fast_paths_and_survive_copying():
    model, given = small(*COMPLETE), tokens(2, 9)
    assert replayable(model)
    for other in (copy.deepcopy(model), torch.compile(model, backend="eager", fullgraph=True)):
        assert_close(other(given).logits, model(given).logits)


def test_checkpoints_and_resumed_runs_keep_it(workplace):
    class Interrupt(plugformer.Callback):
        def on_step(self, run, figures):
            if run.step == 3:
                raise KeyboardInterrupt

    given = *COMPLETE[:2], COMPLETE[3], "depth=2", "head.tied=true", "optimizer=muon"
    whole = trained(*given, "out=whole")
    with pytest.raises(KeyboardInterrupt):
        trained(*given, "out=cut", callbacks=Interrupt())
    trained(*given, "out=cut", "resume=true")
    assert_same_weights("whole", "cut")
    assert plugformer.evaluate("pretrained=whole", quiet=True)["val_loss"] == pytest.approx(whole.metrics["val_loss"])
    trained("depth=2", "out=standard")
    assert "parametrization" not in json.loads((workplace / "standard/checkpoint/plugformer.json").read_text())["model"]
    assert plugformer.load("whole", "head=classifier", "attention=mqa").head.labels
    changes = "parametrization=standard", "depth=3", "depth=1"
    for source, change in [("standard", MUP[:2]), *(("whole", [text]) for text in changes)]:
        with pytest.raises(plugformer.ConfigError, match="pretrained weights have learnt with"):
            plugformer.load(source, *change)


@pytest.mark.parametrize(
    "parts",
    [
        [],
        ["head.tied=true", "attention.qk_norm=true"],
        ["feedforward=moe"],
        ["model=gpt2"],
        ["model=olmo2"],
        ["model=gemma2", "pattern.window=3", "attention.head_dim=6"],
        ["model=bert"],
        ["model=bert", "head=classifier", "head.pooling=first", "head.transform=tanh"],
        ["model=t5"],
        ["model=bart"],
    ],
    ids=" ".join,
)
@pytest.mark.filterwarnings("error::plugformer.PluginWarning")
def test_export_folds_the_multipliers_into_the_weights(tmp_path, parts):
    model, given = small(*parts, *COMPLETE), tokens(2, 9)
    before = model(given, **({"source": given} if model.reads_source else {})).logits
    theirs = getattr(transformers, plugformer.export(model, tmp_path / "out"))
    theirs = theirs.from_pretrained(tmp_path / "out", attn_implementation="eager")
    assert_close(theirs(given, **({"decoder_input_ids": given} if model.reads_source else {})).logits, before, 1e-4)
    assert torch.equal(model(given, **({"source": given} if model.reads_source else {})).logits, before)


def test_a_block_that_would_undo_the_branch_multiplier_is_refused(registry):
    class Normed(plugformer.Sublayers):
        def forward(self, x, context):
            for name, sublayer, its_context in self.steps(context):
                x = x + self.norms[name](sublayer(x, its_context))
            return x

    class Declared(Normed):
        def branch_ends(self):
            return list(self.norms.values())

    plugformer.register("block", "normed", Normed)
    plugformer.register("block", "declared", Declared)
    with pytest.raises(plugformer.ConfigError, match="a norm follows it"):
        small(*COMPLETE, "block=normed")
    assert (
        small(*COMPLETE, "block=declared").construction.multipliers["branch", "decoder.layers.1.norms.attention"] == 0.5
    )


def test_a_head_that_would_train_without_its_multiplier_is_refused(registry):
    class Hasty(OwnHead):
        def logit_loss(self, hidden, targets, context):
            return plugformer.linear_cross_entropy(hidden, self.out.weight, None, targets, 0.0)

    class HastyTied(OwnHead):
        def logit_loss(self, hidden, targets, context):
            return plugformer.linear_cross_entropy(hidden, self.table(), None, targets, 0.0)

    plugformer.register("head", "hasty", Hasty)
    plugformer.register("head", "hasty_tied", HastyTied)
    for head in (["head=hasty"], ["head=hasty_tied", "head.tied=true"]):
        with pytest.raises(plugformer.ConfigError, match="does not call in its loss"):
            small(*MUP, *head)


def test_an_optimizer_of_unknown_kind_is_refused(registry):
    class Descent(plugformer.Optimizer):
        default_lr = 0.1

        def create(self, parameters, lr):
            return [torch.optim.SGD([each.parameter for each in parameters.named], lr)]

    plugformer.register("optimizer", "descent", Descent)
    with pytest.raises(plugformer.ConfigError, match="cannot tell how optimizer=descent"):
        Trainer(job("task=copy", "optimizer=descent", *MUP[:2]))


def register_bare(shape, read):
    class Bare(plugformer.FeedForward):
        def __init__(self, dim: int):
            super().__init__()
            self.low, self.up = nn.Parameter(torch.full(shape(dim), 0.1)), plugformer.Linear(4, dim)

        def forward(self, x, context):
            return self.up(read(x, self.low))

    plugformer.register("feedforward", "bare", Bare)


@pytest.mark.parametrize(
    ("shape", "read"),
    [
        (lambda dim: (dim, 4), lambda x, low: x @ low),
        (lambda dim: (dim, 4), lambda x, low: torch.einsum("btd,dr->btr", x, 2 * low)),
        (lambda dim: (2, dim, 4), lambda x, low: torch.einsum("btd,edr->betr", x, low).sum(1)),
        (lambda dim: (4, dim), lambda x, low: (x + low[0])[..., :4]),
    ],
)
def test_a_bare_matrix_that_is_not_outputs_by_inputs_is_refused(shape, read, registry, workplace):
    register_bare(shape, read)
    run, message = (*TINY, "task=copy", *MUP[:2], "out=a"), r"feedforward.low.*\[outputs, inputs\]"
    with pytest.raises(plugformer.PluginError, match=message):
        plugformer.train(*run, "feedforward=bare")
    with pytest.raises(plugformer.PluginError, match=message):
        plugformer.multirun(*run, "feedforward=mlp,bare")
    assert not (workplace / "a").exists()
    Trainer(job("task=copy", "feedforward=bare"))
    Trainer(job("task=copy", "feedforward=bare", *MUP[:2], "train.freeze=['*.low']"))


def test_a_transposed_bare_matrix_fails_the_check(registry):
    register_bare(lambda dim: (dim, 4), torch.matmul)
    (check,) = [c for c in checks("feedforward=bare", "parametrization=mup") if c.law.name == "coordinates"]
    with pytest.raises(LawBroken, match="multiplies by it as"):
        check()


@pytest.mark.parametrize(
    "read",
    [nn.functional.linear, lambda x, low: x @ (2 * low).T, lambda x, low: torch.einsum("btd,rd->btr", x, low)],
)
def test_a_bare_matrix_of_outputs_by_inputs_gets_its_rate(read, registry):
    register_bare(lambda dim: (4, dim), read)
    trainer = Trainer(job("task=copy", "feedforward=bare", *MUP[:2], "train.lr=1"))
    low = trainer.model.decoder.layers[0].feedforward.low
    assert [rate for group, rate in trainer.optimisation.peaks if any(p is low for p in group["params"])] == [8 / 16]


def test_an_architectures_width_option_grows_too(registry):
    class Adapted(registry["architecture"]["decoder_only"].cls):
        width_options = ("rank",)

        def __init__(self, embedding, stacks, head, *, rank: int = 8):
            super().__init__(embedding, stacks, head)
            self.down, self.spread = plugformer.Linear(rank, 4), nn.ConvTranspose1d(rank, 4, 3)

    plugformer.register("architecture", "adapted", Adapted)
    growth = small(*MUP[:2], "dim=32", "architecture=adapted", "architecture.rank=32").construction.weight_growth
    assert [(growth[name].inputs, growth[name].outputs) for name in ("down.weight", "spread.weight")] == [(4, 1)] * 2


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ([*MUP[:2], "depth=1", "dim=16,32"], "base_heads"),
        (["parametrization=completep", *MUP[1:], "task=reverse", "encoder.depth=3", "decoder.depth=1,2"], "base_depth"),
    ],
)
def test_a_sweep_over_a_size_with_no_base_is_refused(overrides, key, workplace):
    def plan(*more):
        return plugformer.ablate("task=copy", *overrides, *more, dry_run=True, quiet=True)

    with pytest.raises(plugformer.ConfigError, match=f"Set parametrization.{key}"):
        plan()
    assert len(plan(f"parametrization.{key}=2").arms) == 2


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (["parametrization=mup"], "add parametrization.base_dim=16"),
        (["parametrization=completep", "parametrization.base_dim=8"], "add parametrization.base_depth=1"),
    ],
)
def test_training_with_no_base_is_refused(overrides, advice, workplace):
    run = (*TINY, "task=copy", "task.examples=2", "depth=1", "train.steps=1", *overrides, "out=a")
    for workflow, more in ((plugformer.train, []), (plugformer.ablate, ["norm=rms,layer"])):
        with pytest.raises(plugformer.ConfigError, match=advice):
            workflow(*run, *more)
    assert not (workplace / "a").exists()
    assert plugformer.train(*run, advice.removeprefix("add "), quiet=True).result["status"] == "completed"


def test_a_modifiers_width_option_grows_like_a_layers(registry):
    class Bottleneck(plugformer.Modifier):
        def __init__(self, dim: int, *, hidden: int = 8):
            super().__init__()
            self.down, self.up = plugformer.Linear(dim, hidden), plugformer.Linear(hidden, 1)

        def modify_value(self, value, x, context):
            return value * self.up(self.down(x))[:, None]

    plugformer.register("modifier", "bottleneck", Bottleneck)
    found = settings(*WIDE, "parametrization=mup", "modifiers.bottleneck.hidden=64")
    assert [rate for name, (rate, *_) in found.items() if name.endswith("bottleneck.up")] == [1 / 4] * 2
