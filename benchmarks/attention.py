"""The attention backends against their rivals, forward and backward. Prints Markdown; exits 1 on a missed target."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from measuring import Measured, Work, machine, measure, ratio
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import plugformer

WIDTH, WINDOW = 64, 256


@dataclass
class Bench:
    device: torch.device
    dtype: torch.dtype
    batch: int
    heads: int
    rounds: int
    results: dict[str, Measured] = field(default_factory=dict)
    targets: list[tuple[str, str, str, bool]] = field(default_factory=list)

    def ours(
        self, backend: str, pattern: plugformer.Pattern | None = None, positional: str | None = None
    ) -> plugformer.Kernel:
        """Causal attention through a backend. Planning is timed too, although a model shares it between layers."""
        chosen = plugformer.component("backend", backend)
        arguments = {"heads": self.heads, **({"causal": True} if positional == "t5" else {})}
        bias = plugformer.component("positional", positional, **arguments).to(self.device) if positional else None

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            order = torch.arange(query.shape[2], device=self.device)[None]
            span, heads = plugformer.Span(order, order), plugformer.Heads(self.heads, self.heads, WIDTH, WIDTH, 0)
            sight = plugformer.Sight(span, span, True, pattern, bias, offset=0, counted=True)
            request = plugformer.Request(
                sight=sight,
                batch=self.batch,
                heads=heads,
                scale=WIDTH**-0.5,
                device=self.device,
                dtype=self.dtype,
                gradients=True,
            )
            return chosen.plan(request)(query, key, value)

        return attend

    def inputs(self, length: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(length)
        drawn = torch.randn(4, self.batch, self.heads, length, WIDTH, generator=generator)
        return [t.to(self.device, self.dtype).clone().requires_grad_() for t in drawn]

    def work(self, attend: plugformer.Kernel, length: int) -> Work:
        *inputs, upstream = self.inputs(length)

        def forward_and_backward() -> None:
            torch.autograd.backward(attend(*inputs), upstream.detach())
            for tensor in inputs:
                tensor.grad = None

        return forward_and_backward

    def agree(self, ours: plugformer.Kernel, rival: plugformer.Kernel, length: int) -> None:
        with torch.no_grad():
            expected, actual = (attend(*self.inputs(length)[:3]).float() for attend in (rival, ours))
        tolerance = 1e-5 if self.dtype == torch.float32 else 2e-2
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))

    def run(self, rivals: dict[str, Work]) -> None:
        self.results |= measure(rivals, self.device, self.rounds)

    def time_ratio(self, above: str, below: str, *, at_least: float = 0, at_most: float = float("inf")) -> None:
        value, shown = ratio(self.results[above], self.results[below])
        target = f">= {at_least:g}" if at_least else f"<= {at_most:g}"
        self.targets.append((f"time: {above} / {below}", shown, target, at_least <= value <= at_most))

    def memory_ratio(self, above: str, below: str, *, at_most: float) -> None:
        value = self.results[above].peak_bytes / self.results[below].peak_bytes
        self.targets.append((f"memory: {above} / {below}", f"{value:.3g}", f"<= {at_most:g}", value <= at_most))

    def markdown(self) -> str:
        shape = f"batch {self.batch}, {self.heads} heads of {WIDTH}, {self.dtype}, median of {self.rounds} rounds"
        lines = [f"{machine(self.device)}; {shape}", "", "| Case | ms | Peak MB |", "|---|---:|---:|"]
        lines += [f"| {name} | {m.median * 1e3:,.1f} | {m.peak_bytes / 1e6:,.0f} |" for name, m in self.results.items()]
        lines += ["", "| Ratio | Measured | Target | Met |", "|---|---|---|---|"]
        lines += [
            f"| {name} | {shown} | {target} | {'yes' if met else 'NO'} |" for name, shown, target, met in self.targets
        ]
        return "\n".join(lines)

    @property
    def passed(self) -> bool:
        return all(met for *_, met in self.targets)


def in_window(row: object, head: object, query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) & (query - key < WINDOW)


def flash_on_cpu(bench: Bench) -> None:
    for positional, least in ((None, 4), ("alibi", 2), ("t5", 2)):
        torch.manual_seed(0)
        flash = bench.ours("flash", positional=positional)
        torch.manual_seed(0)
        reference = bench.ours("reference", positional=positional)
        bench.agree(flash, reference, 4096)
        names = [f"{backend}, {positional or 'no bias'}, 4,096" for backend in ("flash", "reference")]
        bench.run(dict(zip(names, (bench.work(flash, 4096), bench.work(reference, 4096)), strict=True)))
        bench.time_ratio(names[1], names[0], at_least=least)
        bench.memory_ratio(*names, at_most=0.1)


def sparse_on_cpu(bench: Bench) -> None:
    length, pattern = 16384, partial(plugformer.component, "pattern", window=WINDOW)
    order = torch.arange(length)
    masked = partial(F.scaled_dot_product_attention, attn_mask=in_window(0, 0, order[:, None], order))
    local = bench.ours("sparse", pattern("local"))
    bench.agree(local, masked, length)
    kernels = {
        "local": local,
        "dilated": bench.ours("sparse", pattern("dilated", dilation=4)),
        "longformer": bench.ours("sparse", pattern("longformer", global_tokens=16)),
        "masked SDPA": masked,
        "causal SDPA": partial(F.scaled_dot_product_attention, is_causal=True),
    }
    rivals = {f"{name}, 16,384": bench.work(kernel, length) for name, kernel in kernels.items()}
    bench.run(rivals | {f"local, {n:,}": bench.work(local, n) for n in (8192, 81920)})
    bench.time_ratio("masked SDPA, 16,384", "local, 16,384", at_least=20)
    bench.time_ratio("causal SDPA, 16,384", "local, 16,384", at_least=8)
    bench.time_ratio("dilated, 16,384", "local, 16,384", at_most=2)
    bench.time_ratio("longformer, 16,384", "local, 16,384", at_most=2)
    bench.time_ratio("local, 81,920", "local, 8,192", at_most=13)
    bench.memory_ratio("local, 81,920", "local, 8,192", at_most=13)


def on_cuda(bench: Bench) -> None:
    length = 8192

    def sdpa(kernel: SDPBackend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    parameters = torch.backends.cuda.SDPAParams(*bench.inputs(length)[:3], None, 0.0, True, False)
    usable = {
        SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.can_use_cudnn_attention,
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.can_use_flash_attention,
        SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.can_use_efficient_attention,
    }
    fused = {f"SDPA {kernel.name}": partial(sdpa, kernel) for kernel, can in usable.items() if can(parameters)}
    blocks = create_block_mask(in_window, None, None, length, length, bench.device)
    flex = partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)
    flash, local = bench.ours("flash"), bench.ours("sparse", plugformer.component("pattern", "local", window=WINDOW))
    bench.agree(flash, next(iter(fused.values())), length)
    bench.agree(local, flex, length)
    kernels = {"flash": flash, **fused, "sparse": local, "FlexAttention": flex}
    bench.run({name: bench.work(kernel, length) for name, kernel in kernels.items()})
    bench.time_ratio("flash", min(fused, key=lambda name: bench.results[name].median), at_most=1.05)
    bench.time_ratio("sparse", "FlexAttention", at_most=1.05)


def main() -> int:
    suites: dict[str, Callable[[Bench], None]] = {"flash": flash_on_cpu, "sparse": sparse_on_cpu, "cuda": on_cuda}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=suites, action="append", help="default: flash and sparse, on the CPU")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    chosen = args.suite or ["flash", "sparse"]
    if "cuda" not in chosen:
        bench = Bench(torch.device("cpu"), torch.float32, 1, 4, args.rounds)
    elif chosen == ["cuda"] and torch.cuda.is_available():
        bench = Bench(torch.device("cuda"), torch.bfloat16, 4, 16, args.rounds)
    else:
        parser.error("--suite cuda needs a GPU, and runs alone")
    for name in chosen:
        suites[name](bench)
    print(bench.markdown())
    return 0 if bench.passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
