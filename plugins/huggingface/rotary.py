"""RoPE settings, between a transformers config and `positional=rope` or `longrope`."""

import math
from functools import partial
from typing import Any

from plugformer.components.positional.longrope import LongRope, PairFactors, attention_factor
from plugformer.plugins.huggingface.family import Facts, Family, Tree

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


def positional(family: Family, layer_type: str | None = None) -> Tree:
    """transformers has already gathered the spellings of its versions 4 and 5 into `rope_parameters`.

    Some families have a set of them for each `layer_type`.
    """
    stored = parameters_of(family, layer_type)
    names = family.choose("rope_type", kind := stored["rope_type"], OPTIONS)
    options = {ours: stored[theirs] for theirs, ours in names.items() if stored.get(theirs) is not None}
    if "original_length" in names.values() and layer_type is None:
        options["original_length"] = _original_length(family)
    if "magnitude" in names.values():
        factor = options.setdefault("factor", family.config["max_position_embeddings"] / options["original_length"])
        if stored.get("mscale") and stored.get("mscale_all_dim"):
            above, below = (1 + 0.1 * stored[key] * math.log(max(factor, 1)) for key in ("mscale", "mscale_all_dim"))
            options.setdefault("magnitude", above / below)
    unset = {ours: None for each in OPTIONS.values() for ours in each.values()}  # so that no layer inherits another's
    return {"name": "rope", "base": stored["rope_theta"], "scaling": kind if names else None, **unset, **options}


def longrope(family: Family) -> Tree:
    """transformers has already renamed Phi-3's `su` and `yarn`."""
    stored, config, original = parameters_of(family), family.config, _original_length(family)
    magnitude = stored.get("attention_factor")
    if magnitude is None and stored.get("factor") not in (None, config["max_position_embeddings"] / original):
        magnitude = attention_factor(stored["factor"], original)
    return {
        "name": "longrope",
        "base": stored["rope_theta"],
        "short_factors": stored["short_factor"],
        "long_factors": stored["long_factor"],
        "original_length": original,
        "extended_length": config["max_position_embeddings"],
        "magnitude": magnitude,
    }


def _original_length(family: Family) -> int:
    """As in transformers, one at the config's top level beats the one in `rope_parameters`."""
    key = "original_max_position_embeddings"
    return int(family.config.get(key) or parameters_of(family)[key])


def short_length(family: Family) -> int | None:
    """The `max_length` at which LongRoPE takes its short factors, if it has any of their own."""
    options = longrope(family)
    return None if options["short_factors"] == options["long_factors"] else options["original_length"]


def longrope_config(facts: Facts) -> Tree:
    """Nothing for another positional. A model that uses the long factors at every length gets them as both sets."""
    part = facts.wiring.rotation
    if not (isinstance(part, LongRope) and isinstance(part.stretch, PairFactors)):
        return {}
    option = partial(facts.option, "positional")
    stored = {
        "type": "longrope",
        "short_factor": list(part.stretch.factors),
        "long_factor": list(option("long_factors")),
    }
    return {
        "max_position_embeddings": option("extended_length"),
        "original_max_position_embeddings": option("original_length"),
        "rope_scaling": stored | ({"attention_factor": option("magnitude")} if option("magnitude") else {}),
    }


def parameters_of(family: Family, layer_type: str | None = None) -> dict[str, Any]:
    stored: dict[str, Any] = family.config["rope_parameters"]
    return stored if layer_type is None else stored[layer_type]


def parameters(facts: Facts) -> Tree:
    """`rope_parameters`, which only version 5 reads."""
    return {"rope_type": "default", "rope_theta": facts.option("positional", "base", 10000.0), **(scaling(facts) or {})}


def by_layer_type(facts: Facts) -> Tree:
    """`rope_parameters` for a family with a set for its windowed layers, and one for the others."""
    local, whole = facts.first(lambda layer: layer.window), facts.first(lambda layer: not layer.window)
    return {"sliding_attention": parameters(local), "full_attention": parameters(whole)}


def fraction(facts: Facts) -> float:
    """`partial_rotary_factor`."""
    width = facts.option("positional", "width")
    return float(width / facts.heads.key_width if width else facts.option("positional", "fraction", 1.0))


def scaling(facts: Facts) -> Tree | None:
    """`rope_scaling`, which both versions read."""
    if not (names := OPTIONS.get(kind := facts.option("positional", "scaling"))):
        return None
    values = getattr(facts.wiring.rotation, "stretch", None)
    if values is None:
        return None
    return {"rope_type": kind, **{theirs: getattr(values, ours) for theirs, ours in names.items()}}
