"""Training steps of a Llama. Every library starts from the same weights and sees the same batches."""

import sys
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import torch
import torch._dynamo  # the optimizers import it on first use
import torch.nn.functional as F
from contest import OURS, Contest, Entry, Setting
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

import plugformer
from plugformer.composition.config import configure
from plugformer.tasks.loss import token_loss
from plugformer.training.job import Job
from plugformer.training.trainer import Trainer

if HAS_X_TRANSFORMERS := find_spec("x_transformers"):
    from x_transformers import Decoder, TransformerWrapper

LR, BETAS = 3e-4, (0.9, 0.95)


@dataclass(frozen=True)
class Shape:
    dim: int
    depth: int
    heads: int
    hidden: int
    vocabulary: int
    batch: int
    length: int
    steps: int
    """In one turn."""

    def tokens(self, step: int) -> torch.Tensor:
        """Low ids are likelier, so that there is something to learn."""
        drawn = torch.rand(self.batch, self.length + 1, generator=torch.Generator().manual_seed(step))
        return (drawn**4 * self.vocabulary).long()

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, with causal attention at half of the square."""
        layer = 4 * self.dim**2 + 3 * self.dim * self.hidden + self.length * self.dim
        return 6 * (self.depth * layer + self.dim * self.vocabulary)


SHAPES = {"cpu": Shape(256, 4, 4, 688, 8192, 8, 256, 4), "cuda": Shape(768, 12, 12, 2048, 50304, 16, 1024, 10)}


SMALL = [Shape(64, 2, 4, 176, 256, 16, 64, 20), Shape(128, 4, 4, 344, 256, 16, 128, 8), SHAPES["cpu"]]


def own_loop(setting: Setting) -> list[Contest]:
    """Our model in the very loop that the peer gets. The widest is also timed with its head left to take the loss."""
    contests = []
    for shape, make in [*((shape, _plugformer) for shape in SMALL), (SMALL[-1], _plugformer_with_targets)]:
        job = (shape, _initial_weights(shape, setting), setting.device, setting.dtype, False)
        rivals = {OURS: partial(_loop, make, *job), "transformers": partial(_loop, _transformers, *job)}
        title = f"Own loop, width {shape.dim}"
        if make is _plugformer_with_targets:
            title += ", targets="
        tokens = shape.steps * shape.batch * shape.length
        work = (tokens, "tokens"), tokens * shape.flops_per_token
        contests.append(Contest(title, rivals, partial(same_losses, 1e-4), {"transformers": 1.3}, *work))
    return contests


def eager(setting: Setting) -> list[Contest]:
    on_cpu = setting.device.type == "cpu"
    return [_contest("Llama step", setting, setting.dtype, False, 1.4 if on_cpu else None)]


def compiled(setting: Setting) -> list[Contest]:
    on_cpu = setting.device.type == "cpu"
    return [_contest("Llama step, compiled", setting, setting.dtype, True, None if on_cpu else 1.1)]


def bfloat16(setting: Setting) -> list[Contest]:
    if setting.device.type == "cpu" and not any(
        has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name
    ):
        print("This processor has no bfloat16 instructions, so step-bfloat16 is left out.", file=sys.stderr)
        return []
    return [_contest("Llama step, bfloat16", setting, torch.bfloat16, False, None)]


def _initial_weights(shape: Shape, setting: Setting) -> Path:
    folder = setting.scratch / f"llama-{shape.dim}"
    sizes = (shape.vocabulary, shape.dim, shape.hidden, shape.depth, shape.heads)
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    torch.manual_seed(0)
    # x-transformers' norm has next to no epsilon, and no option for one.
    config = LlamaConfig(**dict(zip(names, sizes, strict=True)), rms_norm_eps=1e-12, use_cache=False)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def _contest(title: str, setting: Setting, dtype: torch.dtype, compiled: bool, target: float | None) -> Contest:
    shape = SHAPES[setting.device.type]
    job = (shape, _initial_weights(shape, setting), setting.device, dtype, compiled)
    rivals = {OURS: partial(_ours, *job), "transformers": partial(_loop, _transformers, *job)}
    if HAS_X_TRANSFORMERS:
        rivals["x-transformers"] = partial(_loop, _x_transformers, *job)
    targets = {name: target for name in rivals if target and name != OURS}
    tokens = shape.steps * shape.batch * shape.length
    flops = tokens * shape.flops_per_token if dtype == setting.dtype else 0
    judge = partial(same_losses, 1e-4 if dtype == torch.float32 else 2e-2)
    return Contest(
        title, rivals, judge, targets, (tokens, "tokens"), flops, lean=not compiled, of_peak=0.4 if compiled else 0
    )


class Drawn(plugformer.Task):
    """The batches that the peers get."""

    shape: Shape

    def model_settings(self):
        return {}

    def check(self, model):
        """The model was made for it."""

    def batch(self, seed, step, size):
        tokens = self.shape.tokens(step)[:size]
        return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}

    def validation(self, size):
        yield self.batch(0, 0, size)

    def loss(self, model, batch):
        return token_loss(model(batch["inputs"], **plugformer.for_head(model, batch["targets"])), batch)


def _ours(shape, folder, device, dtype, compiled) -> Entry:
    """The step that `plugformer train` takes."""
    Drawn.shape = shape
    plugformer.register("task", "drawn", Drawn)
    run = f"task=drawn train.batch_size={shape.batch} train.lr={LR} train.warmup=0 train.clip=null schedule=constant"
    how = f"optimizer.weight_decay=0 device={device.type} precision={str(dtype)[6:]} compile={compiled}"
    return steps_entry(
        shape.steps, Trainer(Job.prepare(configure([f"pretrained={folder}", *run.split(), *how.split()]))).step
    )


def _loop(make, shape, folder, device, dtype, compiled) -> Entry:
    """The usual loop, with the fused optimizer. Compilation covers the loss too."""
    model, mean_loss = make(shape, folder)
    weights = [weight for weight in model.to(device).train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LR, BETAS, weight_decay=0, fused=True)

    def loss_of(tokens):
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return mean_loss(tokens[:, :-1], tokens[:, 1:])

    forward = torch.compile(loss_of) if compiled else loss_of

    def step(index):
        (loss := forward(shape.tokens(index).to(device, non_blocking=True))).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return steps_entry(shape.steps, step)


def steps_entry(steps, step) -> Entry:
    losses, indices = [], count()
    return Entry(lambda: losses.extend(step(next(indices)) for _ in range(steps)), lambda: torch.stack(losses).tolist())


def _cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _plugformer(shape, folder):
    model = plugformer.load(folder)
    return model, lambda inputs, targets: _cross_entropy(model(inputs).logits, targets)


def _plugformer_with_targets(shape, folder):
    model = plugformer.load(folder)
    return model, lambda inputs, targets: model(inputs, targets=targets).loss / targets.numel()


def _transformers(shape, folder):
    model = LlamaForCausalLM.from_pretrained(folder, attn_implementation="sdpa")
    return model, lambda inputs, targets: _cross_entropy(model(inputs).logits, targets)


def _x_transformers(shape, folder):
    width, weights = shape.dim // shape.heads, load_file(folder / "model.safetensors")
    rotary = {"rotary_pos_emb": True, "rotary_emb_dim": width, "attn_dim_head": width, "attn_flash": True}
    mlp = {"ff_glu": True, "ff_swish": True, "ff_no_bias": True, "ff_mult": (shape.hidden + 0.5) / shape.dim}
    layers = Decoder(dim=shape.dim, depth=shape.depth, heads=shape.heads, use_rmsnorm=True, **rotary, **mlp)
    model = TransformerWrapper(num_tokens=shape.vocabulary, max_seq_len=0, use_abs_pos_emb=False, attn_layers=layers)
    model.token_emb.emb.weight.data = weights["model.embed_tokens.weight"]
    model.to_logits.weight.data = weights["lm_head.weight"]
    for index in range(shape.depth):
        attention, feedforward = layers.layers[2 * index][1], layers.layers[2 * index + 1][1].ff
        own = {name.split(".")[-2]: weight for name, weight in weights.items() if f".layers.{index}." in name}
        for name in "qk":  # it rotates neighbouring channels, where Llama pairs a head's halves
            paired = own[f"{name}_proj"].view(shape.heads, 2, -1, shape.dim).transpose(1, 2)
            getattr(attention, f"to_{name}").weight.data = paired.flatten(0, 2)
        attention.to_v.weight.data, attention.to_out.weight.data = own["v_proj"], own["o_proj"]
        feedforward[0].proj.weight.data = torch.cat([own["up_proj"], own["gate_proj"]])
        feedforward[0].proj.bias = None
        feedforward[-1].weight.data = own["down_proj"]
    return model, lambda inputs, targets: _cross_entropy(model(inputs), targets)


def same_losses(tolerance: float, answers: dict[str, list[float]]) -> str:
    ours = torch.tensor(answers[OURS])
    apart = max(float((torch.tensor(losses) / ours - 1).abs().max()) for losses in answers.values())
    assert apart <= tolerance, f"the losses differ: {answers}"
    return f"all {len(ours)} losses, from {ours[0]:.2f} down to {ours[-1]:.2f}, agree to {apart:.0e} of their size."
