"""The linear-time mixers and the experts against their rivals, forward and backward. Exits 1 on a missed target."""

import argparse
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from measuring import Measured, Work, machine, measure, ratio
from torch import Tensor, nn
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

import plugformer

CPU, DIM, HEADS, WIDTH, LONG, TOKENS, VOCABULARY = torch.device("cpu"), 256, 4, 64, 8192, 2048, 16
SIZES = (f"dim={DIM}", f"heads={HEADS}", "depth=1", f"vocab_size={VOCABULARY}")
PEER = {"hidden_size": DIM, "num_hidden_layers": 1, "vocab_size": VOCABULARY, "use_cache": False}
MIXER, MLP = "decoder.layers.0.attention", "decoder.layers.0.feedforward"
Row = tuple[str, Measured, Measured, str, bool]
"""A title, our figures, the rival's, the ratio with its target, and whether that is met."""


def faster(title: str, ours: Measured, rival: Measured, at_least: float) -> Row:
    speedup, shown = ratio(rival, ours)
    return title, ours, rival, f"{shown} times as fast; target {at_least:g}", speedup >= at_least


def slower(title: str, ours: Measured, rival: Measured, at_most: float) -> Row:
    cost, shown = ratio(ours, rival)
    return title, ours, rival, f"{shown} times the time; target {at_most:g}", cost <= at_most


def growth(title: str, long: Measured, short: Measured, at_most: float = 13) -> Iterator[Row]:
    yield slower(title, long, short, at_most)
    memory = long.peak_bytes / short.peak_bytes
    yield title, long, short, f"{memory:.2f} times the memory; target {at_most:g}", memory <= at_most


def report(rows: Iterable[Row]) -> int:
    """Print each row as it is measured. Returns the exit status."""
    print("| Case | Ours | Rival | Ratio |\n|---|---:|---:|---|")
    passed = True
    for title, *sides, verdict, met in rows:
        figures = " | ".join(f"{side.median * 1e3:,.0f} ms, {side.peak_bytes / 1e6:,.0f} MB" for side in sides)
        print(f"| {title} | {figures} | {verdict}{'' if met else ' MISSED'} |", flush=True)
        passed &= met
    return int(not passed)


def agree(ours: Tensor, theirs: Tensor) -> None:
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.detach().abs().max()))


def training(model: nn.Module, path: str, length: int, rows: int = 1) -> Work:
    """One module alone, called again with the arguments that the model gave it, and with a fixed random input."""
    module, calls = model.get_submodule(path), []
    with module.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True), torch.no_grad():
        model(torch.zeros(rows, length, dtype=torch.long))
    (_, *rest), named = calls[0] if calls[0][0] else ([calls[0][1].pop("hidden_states")], calls[0][1])
    x, upstream = torch.randn(rows, length, DIM, requires_grad=True), torch.randn(rows, length, DIM)
    losses = rest[0].shared.record.row_losses if isinstance(model, plugformer.Model) else []

    def step() -> object:
        losses.clear()
        outputs = [module(x, *rest, **named), *(loss.mean() for loss in losses)]
        return torch.autograd.grad(outputs, [x, *module.parameters()], [upstream, *(None for _ in losses)])

    return step


def twins(config: Any) -> tuple[nn.Module, nn.Module]:
    """Ours and transformers', with the same weights."""
    theirs, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.randint(VOCABULARY, (1, 300))
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = plugformer.load(folder)
    agree(ours(tokens).logits, theirs(tokens).logits)
    return ours, theirs.eval()


def kernels(length: int) -> dict[str, Work]:
    """Each gives its gradients for the same random inputs, which are [1, length, heads, ...]."""
    query, key, value, upstream = F.normalize(torch.randn(4, 1, length, HEADS, WIDTH), dim=-1)
    gates = -0.1 * torch.rand(1, length, HEADS), torch.rand(1, length, HEADS)
    inputs, scan = [x.requires_grad_() for x in (query, key, value, *gates)], plugformer.component("scan", "chunked")

    def ours() -> Tensor:
        query, *rest = (x.transpose(1, 2) for x in inputs)
        out, _ = scan(plugformer.Recurrence(query * WIDTH**-0.5, *rest, torch.zeros(1, HEADS, WIDTH, WIDTH)))
        return out.transpose(1, 2)

    def sdpa() -> Tensor:
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs[:3]), is_causal=True).transpose(1, 2)

    rivals = {"ours": ours, "transformers": lambda: torch_chunk_gated_delta_rule(*inputs)[0], "sdpa": sdpa}
    return {
        name: partial(lambda f: torch.autograd.grad(f(), inputs, upstream, allow_unused=True), forward)
        for name, forward in rivals.items()
    }


def delta_rule(rounds: int) -> Iterator[Row]:
    rivals = kernels(LONG)
    for ours, theirs in zip(rivals["ours"](), rivals["transformers"](), strict=True):
        agree(ours, theirs)
    found = measure(rivals | {"short": kernels(LONG // 10)["ours"]}, CPU, rounds)
    yield faster("the gated delta rule, against transformers'", found["ours"], found["transformers"], 3)
    yield faster("the gated delta rule, against causal SDPA", found["ours"], found["sdpa"], 3)
    yield from growth("the gated delta rule, against a tenth of the length", found["ours"], found["short"])


def gated_delta(rounds: int) -> Iterator[Row]:
    """The whole mixers, with their projections."""
    heads = {f"linear_num_{kind}_heads": HEADS for kind in ("key", "value")}
    widths = {f"linear_{kind}_head_dim": WIDTH for kind in ("key", "value")}
    ours, theirs = twins(
        transformers.Qwen3NextConfig(**PEER, **heads, **widths, mlp_only_layers=[0], intermediate_size=8)
    )
    softmax = plugformer.build(*SIZES, "backend=flash")
    rivals = {"ours": training(ours, MIXER, LONG), "sdpa": training(softmax, MIXER, LONG)}
    rivals["transformers"] = training(theirs, "model.layers.0.linear_attn", LONG)
    found = measure(rivals | {"short": training(ours, MIXER, LONG // 10)}, CPU, rounds)
    yield faster("a `gated_delta` mixer, against transformers'", found["ours"], found["transformers"], 3)
    yield faster("a `gated_delta` mixer, against `mha` through SDPA", found["ours"], found["sdpa"], 3)
    yield from growth("a `gated_delta` mixer, against a tenth of the length", found["ours"], found["short"])


def kimi_delta(rounds: int) -> Iterator[Row]:
    """The whole mixers. transformers' takes many seconds and some gigabytes, so it gets fewer rounds."""
    sizes = {"linear_num_heads": HEADS, "linear_head_dim": WIDTH, "intermediate_size": 8}
    no_ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    ours, theirs = twins(transformers.KimiLinearConfig(**PEER, **sizes, **no_ids))
    long = training(ours, MIXER, LONG)
    found = measure({"ours": long, "short": training(ours, MIXER, LONG // 10)}, CPU, rounds)
    yield from growth("a `kimi_delta` mixer, against a tenth of the length", found["ours"], found["short"], 15)
    rivals = {"ours": long, "transformers": training(theirs, "model.layers.0.self_attn", LONG)}
    found = measure(rivals, CPU, min(rounds, 2))
    yield faster("a `kimi_delta` mixer, against transformers'", found["ours"], found["transformers"], 3)


def mamba2(rounds: int) -> Iterator[Row]:
    """transformers gets the size of chunk at which it is fastest."""
    for length in (TOKENS, LONG):
        sizes = {"num_heads": 2 * HEADS, "head_dim": WIDTH, "state_size": 64, "n_groups": 1}
        pairs = {size: twins(transformers.Mamba2Config(**PEER, **sizes, chunk_size=size)) for size in (64, 128, 256)}
        rivals = {str(size): training(theirs, "backbone.layers.0.mixer", length) for size, (_, theirs) in pairs.items()}
        found = measure(rivals | {"ours": training(pairs[64][0], MIXER, length)}, CPU, rounds)
        best = min((found[name] for name in rivals), key=lambda measured: measured.median)
        yield faster(f"a `mamba2` mixer at {length:,} tokens, against transformers'", found["ours"], best, 1)


def experts(rounds: int) -> Iterator[Row]:
    """The feed-forward layers alone, with the balancing loss. The two have the same active width."""
    models = {
        "moe": plugformer.build(*SIZES, "feedforward=moe", "feedforward.experts=16"),
        "mlp": plugformer.build(*SIZES),
    }
    found = measure({name: training(model, MLP, TOKENS // 8, 8) for name, model in models.items()}, CPU, 3 * rounds)
    yield slower("16 experts with 2 active, against `mlp`", found["moe"], found["mlp"], 1.5)


def main() -> int:
    parts = {part.__name__: part for part in (delta_rule, gated_delta, kimi_delta, mamba2, experts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print(f"{machine(CPU)}, transformers {transformers.__version__}\n")
    return report(row for name in args.part or parts for row in parts[name](args.rounds))


if __name__ == "__main__":
    raise SystemExit(main())
