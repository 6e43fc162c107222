"""`capture=`: the outputs of modules by name."""

import threading

import pytest
import torch

import plugformer
from plugformer.components.multipliers import hooked_by_user
from plugformer.training.devices.activation_checkpointing import recompute_layers
from support import assert_close, gradients_of, small, tokens

pytestmark = pytest.mark.usefixtures("registry")

ATTENTIONS = ["decoder.layers.*.attention"]


def heard(module, run):
    """What a plain hook gets at each call."""
    outputs = []
    with module.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        run()
    return outputs


def test_it_gives_each_match_with_gradients_both_ways_and_leaves_no_hook():
    model, x = small(), tokens(2, 7)
    out = model(x, capture=ATTENTIONS)
    assert list(out.captured) == ["decoder.layers.0.attention", "decoder.layers.1.attention"]
    assert not any(map(hooked_by_user, model.modules()))
    assert torch.equal(out.logits, model(x).logits)
    assert model(x).captured == {}
    logits = []
    (expected,) = heard(model.decoder.layers[1].attention, lambda: logits.append(model(x).logits))
    actual = out.captured["decoder.layers.1.attention"]
    assert torch.equal(actual, expected)
    slopes = [
        torch.autograd.grad(y.sum(), h, retain_graph=True) for y, h in [(out.logits, actual), (*logits, expected)]
    ]
    assert torch.equal(slopes[0][0], slopes[1][0])
    assert torch.equal(gradients_of(actual.square().sum(), model), gradients_of(expected.square().sum(), model))


def test_a_star_spans_dots_only_if_nothing_matches_otherwise():
    model, x = small(), tokens(1, 3)
    assert list(model(x, capture="decoder.layers.*").captured) == ["decoder.layers.0", "decoder.layers.1"]
    assert list(model(x, capture=["*.query"]).captured) == [f"decoder.layers.{i}.attention.query" for i in (0, 1)]


def test_later_visits_and_calls_are_numbered_as_kernels_are():
    model, x = small("loops=2"), tokens(1, 5)
    out = model(x, capture=[*ATTENTIONS, "decoder.layers.1", "decoder.layers.0.dropout"])
    assert set(out.kernels) < set(out.captured)
    for name, path in [
        ("decoder.layers.1.attention", "decoder.layers.1#2.attention"),
        ("decoder.layers.1", "decoder.layers.1#2"),
        ("decoder.layers.0.dropout", "decoder.layers.0#2.dropout#2"),
    ]:
        outputs = heard(model.get_submodule(name), lambda: model(x))
        assert torch.equal(out.captured[name], outputs[0])
        assert torch.equal(out.captured[path], outputs[-1])


def test_the_fused_loss_steps_aside():
    model, x = small("head.tied=false"), tokens(2, 7)
    out = model(x, targets=x, capture=["head.output"])
    assert_close(out.captured["head.output"], model(x).logits)
    assert_close(out.loss, model(x, targets=x).loss)


@torch.no_grad()
def test_a_cached_chunk_gives_its_own_tokens():
    model, x, name = small("attention=mla"), tokens(2, 7), "decoder.layers.1.attention"
    cache = model.new_cache(2, 7)
    chunks = [model(chunk, cache=cache, capture=name).captured[name] for chunk in x.split(3, 1)]
    assert_close(torch.cat(chunks, 1), model(x, capture=name).captured[name])


class InPlace(plugformer.FeedForward):
    """With a fast path that saves other tensors for the backward pass."""

    def __init__(self, dim: int):
        super().__init__()
        self.dense = plugformer.Linear(dim, dim)

    def forward(self, x, context):
        return x @ self.dense.weight.T * 2 if plugformer.is_plain(self.dense) else self.dense(x).mul_(x.new_tensor(2))


def test_checkpointing_and_a_later_change_in_place_leave_it_alone():
    plugformer.register("feedforward", "in_place", InPlace)
    model, x, found = small("feedforward=in_place").train(), tokens(2, 7), []
    for _ in range(2):
        out = model(x, capture=["decoder.layers.*.feedforward", "*.dense"])
        kept = dict(out.captured)
        found.append(gradients_of(out.logits.sum() + sum(t.square().sum() for t in kept.values()), model))
        assert out.captured.keys() == kept.keys()
        assert torch.equal(2 * kept["decoder.layers.0.feedforward.dense"], kept["decoder.layers.0.feedforward"])
        recompute_layers(model)
    assert_close(*found)
    assert not hooked_by_user(model.decoder.layers[0].feedforward.dense)


class Squashed(plugformer.Modifier):
    """Its rule calls a module, which a tiled backward pass calls again."""

    def __init__(self):
        super().__init__()
        self.squash = torch.nn.Tanh()

    def modify_scores(self, x, context):
        return plugformer.ScoreMod(lambda score, query, key: self.squash(score))


def test_a_tiled_backward_pass_captures_nothing_more():
    plugformer.register("modifier", "squashed", Squashed)
    model, x = small("depth=1", "modifiers.squashed=true"), tokens(1, 260)
    out = model(x, capture=["*.query", "*.squash"])
    names = list(out.captured)
    assert_close(gradients_of(out.logits.sum(), model), gradients_of(model(x).logits.sum(), model))
    assert list(out.captured) == names
    assert not any(map(hooked_by_user, model.modules()))


def test_another_threads_pass_is_not_captured():
    model, x, other = small(), tokens(2, 7), {}
    expected = [model(rows, capture=ATTENTIONS).captured for rows in (x, x[:1])]
    thread = threading.Thread(target=lambda: other.update(model(x[:1], capture=ATTENTIONS).captured))

    def meanwhile(*call):
        if thread.ident is None:
            thread.start()
            thread.join()

    with model.decoder.layers[0].register_forward_hook(meanwhile):
        torch.testing.assert_close([model(x, capture=ATTENTIONS).captured, other], expected)


@pytest.mark.parametrize(
    ("capture", "message"),
    [
        ([*ATTENTIONS, "decoder.layers.0.atention"], "matches no module. Did you mean 'decoder.layers.0.attention'"),
        (["decoder.layers"], "decoder.layers is not called"),
        (["*.table"], "tile by tile"),
        ([3], "must be a list of names"),
    ],
)
def test_what_cannot_be_captured_is_refused(capture, message):
    model = small("positional=t5")
    with pytest.raises(plugformer.InputError, match=message):
        model(tokens(1, 3), capture=capture)
    assert not any(map(hooked_by_user, model.modules()))


def test_a_failed_pass_leaves_no_hook():
    model = small()
    with pytest.raises(plugformer.InputError, match="mask has shape"):
        model(tokens(1, 3), torch.ones(2, 2), capture=ATTENTIONS)
    assert not any(map(hooked_by_user, model.modules()))


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False])
def test_it_compiles_beside_runs(whole):
    """Checkpointing breaks the graph. The pass without `capture` leaves graphs that know of no hook."""
    torch.compiler.reset()
    model, x = small("depth=1").train(), tokens(2, 7)
    given = {"bidirectional": x // 20}
    expected = model(x, capture=ATTENTIONS, **given)
    if not whole:
        recompute_layers(model)
    compiled = torch.compile(model, fullgraph=whole, backend="eager")
    assert_close(compiled(x, **given).logits, expected.logits)
    for _ in range(2):
        torch.testing.assert_close(compiled(x, capture=ATTENTIONS, **given).captured, expected.captured)
    assert not any(map(hooked_by_user, model.decoder.layers[0].attention.modules()))
    assert len(heard(model.decoder.layers[0].attention, lambda: model(x))) == 1
