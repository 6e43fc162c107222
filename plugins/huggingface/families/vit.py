"""Vision Transformer (ViT)."""

import math
from dataclasses import replace
from typing import Any

from plugformer.plugins.huggingface.families.bert import CLASSIFIER, POSITIONS, encoder_body, encoder_config
from plugformer.plugins.huggingface.family import Documents, Facts, Family, Form, Tree, projections, within
from plugformer.plugins.huggingface.layouts import Kernels, Place, Wrapped

PREPROCESSOR = "preprocessor_config.json"
FILTERS = {"0": "nearest", "1": "lanczos", "2": "bilinear", "3": "bicubic"}
"""By Pillow's numbers."""


class ViT(Family):
    """Vision Transformer (ViT): a pre-norm encoder over image patches (Dosovitskiy et al. 2021)."""

    model_type, topology, prefix = "vit", "encoder_only", "vit"
    names = {
        "embedding.projection": "embeddings.patch_embeddings.projection",
        "embedding.class_token.weight": "embeddings.cls_token",
        f"{POSITIONS}.weight": "embeddings.position_embeddings",
        "encoder.final_norm": "layernorm",
        **within(
            "encoder",
            "encoder.layer",
            {
                **projections(
                    "attention", "attention", *(f"attention.{n}" for n in ("query", "key", "value")), "output.dense"
                ),
                "feedforward.up": "intermediate.dense",
                "feedforward.down": "output.dense",
                "norms.attention": "layernorm_before",
                "norms.feedforward": "layernorm_after",
            },
        ),
    }
    layouts = {"embedding.class_token.weight": (Wrapped(), 0), f"{POSITIONS}.weight": (Wrapped(), 0)}
    forms = {
        "ViTForImageClassification": Form(CLASSIFIER | {"transform": None}, {"head.classes": "classifier"}),
        "ViTModel": Form({"name": "pooled", "pooling": "first"}),
    }
    ignored = (r"pooler\.dense\.(weight|bias)", r"embeddings\.mask_token")  # neither is on the way to the output
    renamed = {  # the names that transformers 5 uses in memory
        r"^layers\.": "encoder.layer.",
        "q_proj": "attention.query",
        "k_proj": "attention.key",
        "v_proj": "attention.value",
        r"o_proj|mlp\.fc2": "output.dense",
        r"mlp\.fc1": "intermediate.dense",
    }

    def place(self, ours: str) -> Place:
        kernels = Kernels((self.config["num_channels"], *_pair(self.config["patch_size"])))
        place = super().place(ours)
        return replace(place, layout=kernels) if ours == "embedding.projection.weight" else place

    def body(self, documents: Documents) -> Tree:
        config = self.config
        body = encoder_body(self, config)
        body["attention"] |= {"bias": config["qkv_bias"], "out_bias": None if config["qkv_bias"] else True}
        grid = [
            side // patch for side, patch in zip(_pair(config["image_size"]), _pair(config["patch_size"]), strict=True)
        ]
        sizes = {key: config[key] for key in ("image_size", "patch_size")} | {"channels": config["num_channels"]}
        embedding = {"name": "patch", **sizes, **self._preprocessing(documents(PREPROCESSOR) or {})}
        return body | {"block": "pre_norm", "max_length": math.prod(grid) + 1, "embedding": embedding}

    def _preprocessing(self, stored: Tree) -> Tree:
        size = stored.get("size")
        wanted = _pair(self.config["image_size"])
        sides = [size.get("height"), size.get("width")] if isinstance(size, dict) else _pair(size)
        if size is not None and sides != wanted:
            self.refuse(f"{PREPROCESSOR}: a size other than the model's, size", size)
        if stored.get("do_center_crop") and stored.get("crop_size", size) != size:
            self.refuse(f"{PREPROCESSOR}: crop_size", stored["crop_size"])
        # Our pixels are always divided by 255 first, so any other scale goes into the mean and deviation.
        scale = round(255 * (stored.get("rescale_factor", 1 / 255) if stored.get("do_rescale", True) else 1), 9)
        options: Tree = {"resample": self.choose(f"{PREPROCESSOR}: resample", str(stored.get("resample", 2)), FILTERS)}
        for key, neutral in (("mean", 0.0), ("std", 1.0)):
            values = stored.get(f"image_{key}", 0.5) if stored.get("do_normalize", True) else neutral
            values = values if isinstance(values, list) else [values]
            options[key] = [value / scale for value in (values[:1] if len(set(values)) == 1 else values)]
        return options

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        options = facts.spec.embedding.to_data()
        return encoder_config(facts) | {
            "image_size": options.get("image_size", 224),
            "patch_size": options.get("patch_size", 16),
            "num_channels": options.get("channels", 3),
            "qkv_bias": facts.option("attention", "bias", True),
        }

    @classmethod
    def documents(cls, facts: Facts) -> Tree:
        if (image := facts.model.embedding.image_format) is None:
            return {}
        stored = {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": image.height, "width": image.width},
            "resample": next((int(number) for number, name in FILTERS.items() if name == image.resample), 2),
            "image_mean": list(image.mean),
            "image_std": list(image.std),
        }
        return {PREPROCESSOR: stored}


def _pair(size: Any) -> list[int]:
    return list(size) if isinstance(size, list | tuple) else [size, size]
