import math

import pytest
import torch
from torch import nn

from plugformer import ConfigError, component
from support import assert_close, small, tokens


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("gelu", [1.0], 0.841345),
        ("gelu_tanh", [1.0], 0.841192),
        ("relu", [-1.0], 0),
        ("relu2", [3.0], 9),
        ("relu2", [-3.0], 0),
        ("silu", [1.0], 1 / (1 + math.exp(-1))),
        ("swiglu", [1.0, 2.0], 2 / (1 + math.exp(-1))),
        ("geglu", [1.0, 2.0], 2 * 0.841345),
    ],
)
def test_activations(name, inputs, expected):
    assert float(component("activation", name)(*torch.tensor(inputs))) == pytest.approx(expected, abs=1e-6)


def test_norms():
    x = torch.tensor([3.0, 4.0])
    assert_close(component("norm", "rms", dim=2, eps=3.5)(x), [0.75, 1.0])
    assert_close((bare := component("norm", "rms", dim=2, eps=3.5, weight=False))(x), [0.75, 1.0])
    assert not bare.state_dict()
    assert_close(component("norm", "layer", dim=2, eps=0.75)(x), [-0.5, 0.5])


@pytest.mark.parametrize(
    ("overrides", "hidden"),
    [
        (["activation=gelu"], 128),
        (["activation=swiglu"], 88),
        (["activation=geglu", "dim=48"], 128),
        (["activation=relu", "feedforward.ratio=1.5"], 48),
        (["activation=swiglu", "feedforward.hidden=50"], 50),
        (["model=llama", "dim=256"], 688),
    ],
)
def test_mlp_width(overrides, hidden):
    assert small(*overrides).decoder.layers[0].feedforward.up.out_features == hidden


@pytest.mark.parametrize("block", ["pre_norm", "parallel"])
def test_with_zero_output_projections_only_the_final_norm_is_left(block):
    model, x = small(f"block={block}"), tokens(2, 5)
    for layer in model.decoder.layers:
        nn.init.zeros_(layer.attention.out.weight)
        nn.init.zeros_(layer.feedforward.down.weight)
    vectors = model.embedding(x)
    expected = vectors / (vectors.square().mean(-1, keepdim=True) + 1e-5).sqrt() * model.decoder.final_norm.weight
    assert_close(model(x).hidden, expected)


@pytest.mark.parametrize("shared", ["true", "false"])
def test_parallel_sublayers_both_read_the_blocks_input(shared):
    model, seen = small("block=parallel", f"block.shared_norm={shared}"), {}
    layer = model.decoder.layers[0]
    for name, module in {"block": layer, "attention": layer.attention, "mlp": layer.feedforward}.items():
        module.register_forward_hook(lambda _, inputs, out, name=name: seen.update({name: (inputs[0], out)}))
    model(tokens(1, 5))
    x = seen["block"][0]
    assert_close(seen["mlp"][0], layer.norms["attention" if shared == "true" else "feedforward"](x))
    assert_close(seen["block"][1], x + seen["attention"][1] + seen["mlp"][1])


def as_pytorch_names(layer):
    weights = {}
    for theirs, ours in (("self_attn", layer.attention), ("multihead_attn", layer.cross_attention)):
        for kind in ("weight", "bias") if ours is not None else ():
            weights[f"{theirs}.in_proj_{kind}"] = torch.cat(
                [getattr(p, kind) for p in (ours.query, ours.key, ours.value)]
            )
            weights[f"{theirs}.out_proj.{kind}"] = getattr(ours.out, kind)
    modules = {"linear1": layer.feedforward.up, "linear2": layer.feedforward.down}
    modules |= {f"norm{number}": norm for number, norm in enumerate(layer.norms.values(), 1)}
    return weights | {f"{name}.{kind}": p for name, module in modules.items() for kind, p in module.named_parameters()}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("backend", ["reference", "flash", "sparse"])
@pytest.mark.parametrize("block", ["post_norm", "pre_norm"])
def test_the_2017_model_equals_torch_nn_transformer(block, backend):
    ours = small("model=transformer", f"block={block}", f"backend={backend}").double()
    theirs = nn.Transformer(32, 4, 2, 2, 128, 0.0, batch_first=True, norm_first=block == "pre_norm").double()
    for stack, peer in ((ours.encoder, theirs.encoder), (ours.decoder, theirs.decoder)):
        peer.norm = stack.final_norm  # the paper has none after post-norm layers; PyTorch adds one regardless
        for layer, peer_layer in zip(stack.layers, peer.layers, strict=True):
            peer_layer.load_state_dict(as_pytorch_names(layer))

    def embedded(ids):
        angles = torch.arange(ids.shape[1])[:, None] / 10000 ** (torch.arange(0, 32, 2) / 32)
        return ours.embedding.table()[ids] * 32**0.5 + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    source, target, real = tokens(2, 7), tokens(2, 5, seed=1), torch.arange(7) < torch.tensor([[7], [4]])
    masks = {"src_key_padding_mask": ~real, "memory_key_padding_mask": ~real}
    expected = theirs(embedded(source), embedded(target), tgt_mask=torch.ones(5, 5).triu(1).bool(), **masks)
    out = ours(target, source=source, source_mask=real)
    assert_close(out.hidden, expected)
    assert_close(out.logits, expected @ ours.embedding.table().T)


@pytest.mark.parametrize("block", ["pre_norm", "post_norm", "sandwich", "output_norm", "conv_pre_norm"])
def test_two_layers_of_one_sublayer_are_one_whole_layer(block):
    whole = small("depth=1", f"block={block}")
    halves = small(f"block={block}", "layers.0.feedforward=none", "layers.1.attention=none")
    stored = whole.state_dict()
    halves.load_state_dict({k.replace(".0.", ".1.") if "feedforward" in k else k: v for k, v in stored.items()})
    assert_close(halves(tokens(2, 7)).logits, whole(tokens(2, 7)).logits)
    assert halves.new_cache(2, 7).nbytes == whole.new_cache(2, 7).nbytes


@pytest.mark.parametrize("block", ["block=parallel", "block.shared_norm=true"])
def test_a_parallel_block_without_attention_is_pre_norm(block):
    parallel, plain = small("attention=none", "block=parallel", block), small("attention=none")
    assert_close(parallel(tokens(2, 7)).logits, plain(tokens(2, 7)).logits)


def test_an_empty_layer_is_refused():
    with pytest.raises(ConfigError, match=r"layers\.1\.attention=none and feedforward=none leave a layer empty"):
        small("feedforward=none", "layers.1.attention=none")


def test_multipliers_on_the_embedding_and_the_logits():
    model, ids = small("embedding.multiplier=3", "embedding.scale=true", "head.multiplier=0.25"), tokens(2, 7)
    assert_close(model.embedding(ids), 3 * 32**0.5 * model.embedding.tokens.weight[ids])
    assert_close((out := model(ids)).logits, 0.25 * out.hidden @ model.head.output.weight.T)
    assert_close(model(ids, targets=ids).loss, nn.functional.cross_entropy(out.logits.mT, ids, reduction="sum"))
