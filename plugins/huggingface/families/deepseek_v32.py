"""DeepSeek-V3.2."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from plugformer.components.attention.dsa import DeepSeekSparse
from plugformer.plugins.huggingface.families.decoder import forms_of, in_layers
from plugformer.plugins.huggingface.families.deepseek import DeepSeekV3
from plugformer.plugins.huggingface.families.experts import has_experts
from plugformer.plugins.huggingface.family import Facts, Tree, parts_of
from plugformer.plugins.huggingface.layouts import Layout

INDEXER = {
    "attention.index_query": "self_attn.indexer.wq_b",
    "attention.index_key": "self_attn.indexer.wk",
    "attention.index_norm": "self_attn.indexer.k_norm",
    "attention.index_weights": "self_attn.indexer.weights_proj",
}


@dataclass(frozen=True)
class RotatedByHalves(Layout):
    """Heads of `width` whose first `rotary` channels are stored for RoPE's half layout, and held as interleaved."""

    width: int
    rotary: int

    def read(self, stored: Tensor, part: int) -> Tensor:
        return self._transposed(stored, (2, -1))

    def write(self, parts: Sequence[Tensor]) -> Tensor:
        return self._transposed(parts[0], (-1, 2))

    def _transposed(self, tensor: Tensor, grid: tuple[int, int]) -> Tensor:
        heads = torch.unflatten(tensor, 0, (-1, self.width))
        rotated = torch.unflatten(heads[:, : self.rotary], 1, grid).transpose(1, 2).flatten(1, 2)
        return torch.cat([rotated, heads[:, self.rotary :]], 1).flatten(0, 1)


class DeepSeekV32(DeepSeekV3):
    """DeepSeek-V3.2: DeepSeek-V3 with sparse attention over the tokens that a lightning indexer chooses."""

    model_type = "deepseek_v32"
    forms = forms_of("DeepseekV32", classifier=False)
    names = {**DeepSeekV3.names, **in_layers(INDEXER)}
    constants = {"mlp_bias": False, "rope_interleave": True}

    def layouts_at(self, layer: int | None) -> Mapping[str, tuple[Layout, int]]:
        """Its indexer pairs RoPE's channels otherwise than its attention does, and a layer of ours has one RoPE."""
        layout = RotatedByHalves(self.config["index_head_dim"], self.config["qk_rope_head_dim"])
        layouts = dict(super().layouts_at(layer))
        for name in ("query", "key", "norm"):
            layouts |= parts_of(layout, "decoder", f"attention.index_{name}")
        return layouts

    def attention(self, index: int) -> Tree:
        config = self.config
        if not config["q_lora_rank"]:
            self.refuse("q_lora_rank", config["q_lora_rank"])
        return super().attention(index) | {
            "name": "dsa",
            "tokens": config["index_topk"],
            "index_heads": config["index_n_heads"],
            "index_dim": config["index_head_dim"],
        }

    def is_sparse(self, index: int) -> bool:
        return bool(self.config["mlp_layer_types"][index] == "sparse")

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        config = super().describe(facts)
        del config["rope_interleave"]
        config["mlp_layer_types"] = ["sparse" if has_experts(layer) else "dense" for layer in facts.layers]
        if not isinstance(sparse := facts.attention, DeepSeekSparse):
            return config
        return config | {
            "index_topk": sparse.tokens,
            "index_n_heads": sparse.index_heads,
            "index_head_dim": sparse.index_dim,
        }
