"""RoPE settings, between a transformers config and `positional=rope`."""

import math
from typing import Any

from plugformer.plugins.huggingface.facts import Facts
from plugformer.plugins.huggingface.family import Family, Tree

OPTIONS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_max_position_embeddings": "original_length",
        "low_freq_factor": "slow_turns",
        "high_freq_factor": "fast_turns",
    },
    "yarn": {
        "factor": "factor",
        "original_max_position_embeddings": "original_length",
        "beta_slow": "slow_turns",
        "beta_fast": "fast_turns",
        "attention_factor": "magnitude",
        "truncate": "whole_pairs",
    },
}


def positional(family: Family) -> Tree:
    """transformers has already gathered the spellings of its versions 4 and 5 into `rope_parameters`."""
    stored: dict[str, Any] = family.config["rope_parameters"]
    names = family.choose("rope_type", kind := stored["rope_type"], OPTIONS)
    options = {ours: stored[theirs] for theirs, ours in names.items() if stored.get(theirs) is not None}
    if "magnitude" in names.values():
        factor = options.setdefault("factor", family.config["max_position_embeddings"] / options["original_length"])
        if stored.get("mscale") and stored.get("mscale_all_dim"):
            above, below = (1 + 0.1 * stored[key] * math.log(max(factor, 1)) for key in ("mscale", "mscale_all_dim"))
            options.setdefault("magnitude", above / below)
    return {"name": "rope", "base": stored["rope_theta"], "scaling": kind if names else None, **options}


def scaling(facts: Facts) -> Tree | None:
    """`rope_scaling`, which both versions read."""
    if not (names := OPTIONS.get(kind := facts.option("positional", "scaling"))):
        return None
    rotary = facts.model.stacks[-1].wirings[0].rotation
    values = getattr(rotary, "stretch", None)
    return values and {"rope_type": kind, **{theirs: getattr(values, ours) for theirs, ours in names.items()}}
