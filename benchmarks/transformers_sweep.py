"""The demo's sweep as a plain loop over transformers' Llama. `workloads/sweep.py` prepares its folder and times it.

It imports nothing of plugformer's. For each run it reads the initial weights and the batches, trains, scores and saves.
"""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

ROTATE = modeling_llama.apply_rotary_pos_emb
LR, MUON_LR, MOMENTUM, WEIGHT_DECAY = 1e-2, 2e-2, 0.95, 0.1


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` in float32. In its own bfloat16 it is several times slower on many CPUs, and rounds more."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                x = weight.grad.lerp(average.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                tall = len(x) > x.shape[1]
                x = (x.T if tall else x) / x.norm().clamp(min=1e-7)
                for _ in range(5):
                    gram = x @ x.T
                    x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
                weight.mul_(1 - group["lr"] * WEIGHT_DECAY)
                weight.sub_(x.T if tall else x, alpha=group["lr"] * max(1, len(weight) / weight.shape[1]) ** 0.5)


def summed_loss(model, run, batch):
    length = batch["inputs"].shape[1]
    x = model.model.embed_tokens(batch["inputs"]) * model.config.hidden_size**0.5
    if "sinusoids" in run:
        x = x + run["sinusoids"][:length]
    mask = run["alibi"][:, :, :length, :length] if "alibi" in run else None
    logits = model(inputs_embeds=x, attention_mask=mask).logits
    return F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")


def train(run, folder):
    rotary = "sinusoids" not in run and "alibi" not in run
    modeling_llama.apply_rotary_pos_emb = ROTATE if rotary else lambda query, key, *rest: (query, key)
    model = LlamaForCausalLM(LlamaConfig(**run["config"], use_cache=False, attn_implementation="sdpa"))
    model.load_state_dict(run["weights"])
    norm_weights = {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0}
    embeddings = {"params": [model.model.embed_tokens.weight, model.lm_head.weight], "weight_decay": WEIGHT_DECAY}
    optimizers = [
        Muon([weight for weight in model.model.layers.parameters() if weight.ndim == 2], {"lr": MUON_LR}),
        torch.optim.AdamW([embeddings, norm_weights], LR, (0.9, 0.95), fused=True),
    ]
    for batch, factor in zip(run["batches"], run["schedule"], strict=True):
        (summed_loss(model, run, batch) / batch["targets"].numel()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * factor
            optimizer.step()
            optimizer.zero_grad()
    model.eval().save_pretrained(folder)
    with torch.inference_mode():
        return {
            metric: float(sum(summed_loss(model, run, b) for b in batches)) / sum(b["targets"].numel() for b in batches)
            for metric, batches in run["validation"].items()
        }


if __name__ == "__main__":
    prepared, out = map(Path, sys.argv[1:])
    scores = {file.stem: train(torch.load(file), out / file.stem) for file in sorted(prepared.glob("*.pt"))}
    (out / "scores.json").write_text(json.dumps(scores))
