"""Generation settings, between generation_config.json and a composition."""

from collections.abc import Sequence
from typing import Any

from plugformer.components.architectures import Model
from plugformer.plugins.huggingface.family import Family, Tree
from plugformer.registry.errors import ConfigError

NEUTRAL: Tree = {
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings")),
    **dict.fromkeys(("sequence_bias", "forced_decoder_ids", "exponential_decay_length_penalty", "penalty_alpha")),
    **dict.fromkeys(("dola_layers", "watermarking_config", "constraints", "renormalize_logits", "token_healing")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty")),
    **dict.fromkeys(("encoder_repetition_penalty", "num_beam_groups", "guidance_scale"), 1),
}
"""Settings that have no counterpart here, with the value besides null, zero and empty at which they do nothing."""
NEUTRAL_IN_SAMPLING: Tree = {
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff")),
    **dict.fromkeys(("typical_p", "num_beams"), 1),
}


def settings(stored: Tree, family: Family, vocab_size: int, reads_source: bool) -> Tree:
    """Our generation keys for the contents of generation_config.json. A setting that we lack is refused."""
    stored = {key: value for key, value in stored.items() if value is not None}
    for key, neutral in (NEUTRAL | (NEUTRAL_IN_SAMPLING if stored.get("do_sample") else {})).items():
        if stored.get(key) and stored[key] != neutral:
            family.refuse(f"the generation setting {key}", stored[key])

    def ids(*keys: str) -> list[int]:
        """The ids under the first key that has any in range. transformers' defaults may exceed a small vocabulary."""
        for key in keys:
            value = stored.get(key, [])
            given = value if isinstance(value, list) else [value]
            if in_range := [token for token in given if 0 <= token < vocab_size]:
                return in_range
        return []

    processors: Tree = {}
    if stored.get("repetition_penalty", 1) != 1:
        processors["repetition_penalty"] = {"penalty": stored["repetition_penalty"]}
    if stored.get("no_repeat_ngram_size"):
        processors["no_repeat_ngram"] = {"size": stored["no_repeat_ngram_size"]}
    if stored.get("min_new_tokens"):
        processors["min_length"] = {"tokens": stored["min_new_tokens"]}
    elif stored.get("min_length"):
        processors["min_length"] = {"tokens": stored["min_length"], "with_prompt": True}
    first, last = ids("forced_bos_token_id"), ids("forced_eos_token_id")
    if first and not reads_source:
        family.refuse("the generation setting forced_bos_token_id", first[0])
    if first or last:
        processors["forced_tokens"] = {"first": first, "last": min(last, default=None)}
    # A decoder's max_length counts its prompt, so it says nothing about how many tokens to add.
    most = stored["max_length"] - 1 if reads_source and "max_length" in stored else None
    start = ids("decoder_start_token_id", "bos_token_id") if reads_source else ids("bos_token_id")
    eos = ids("eos_token_id")
    return {
        "start_token": start[0] if start else None,
        "eos": eos[0] if len(eos) == 1 else eos or None,
        "max_new_tokens": stored.get("max_new_tokens", most),
        "decoding": _decoding(stored),
        "processors": processors,
    }


def _decoding(stored: Tree) -> Tree:
    if stored.get("do_sample"):
        options: Tree = {key: stored[key] for key in ("temperature", "top_p") if key in stored}
        return {"name": "sample", "top_k": stored.get("top_k", 50) or None, **options}
    if stored.get("num_beams", 1) > 1:
        options = {key: stored[key] for key in ("length_penalty", "early_stopping") if key in stored}
        return {"name": "beam", "beams": stored["num_beams"], **options}
    return {"name": "greedy"}


def tokens(model: Model) -> Tree:
    """The special ids, which go in config.json too."""
    eos: Any = list(model.eos) if isinstance(model.eos, Sequence) else model.eos
    return {"eos_token_id": eos, "decoder_start_token_id" if model.reads_source else "bos_token_id": model.start_token}


def document(model: Model) -> Tree:
    """generation_config.json for a model. A setting that it cannot hold is refused, as the text would differ."""
    stored = tokens(model) | {"max_new_tokens": model.max_new_tokens}
    for choice in (model.spec.decoding, *model.spec.processors):
        options = choice.options
        first = options.get("first", ())
        forced = {"forced_bos_token_id": first[0] if first else None, "forced_eos_token_id": options.get("last")}
        most_forced = 1 if model.reads_source else 0  # transformers can force one first token, in an encoder-decoder
        sampling = {key: options.get(key) for key in ("temperature", "top_p")}
        sampling |= {"do_sample": True, "top_k": options.get("top_k") or 0}
        forms: dict[str, Tree | None] = {
            "greedy": {},
            "beam": {"num_beams": options.get("beams"), **{k: v for k, v in options.items() if k != "beams"}},
            "sample": sampling,
            "speculative": sampling if options.get("temperature") else {},  # guessing changes only the speed
            "repetition_penalty": {"repetition_penalty": options.get("penalty")},
            "no_repeat_ngram": {"no_repeat_ngram_size": options.get("size")},
            "min_length": {"min_length" if options.get("with_prompt") else "min_new_tokens": options.get("tokens")},
            "forced_tokens": forced if len(first) <= most_forced else None,
        }
        if (form := forms.get(choice.name)) is None:
            undo = "decoding=greedy" if choice is model.spec.decoding else f"processors.{choice.name}=false"
            raise ConfigError(
                f"transformers has no generation setting for {choice.name} as it is set here, so the export would "
                f"generate other text. To export without it, add the override {undo}."
            )
        stored |= form
    return {key: value for key, value in stored.items() if value is not None}
