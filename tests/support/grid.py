"""A small set of compositions, drawn from the registry, in which every valid pair of components meets.

Adding a part adds rows for that part and leaves every other row as it is. For that, the `CORE` parts are covered
together, and any other part gets rows of its own, which are filled up with core parts only.
Without --thorough the tests take only the first few of those, so that a further part costs little.
"""

import random
from collections import Counter, defaultdict
from functools import cache
from itertools import combinations, product

from plugformer import ConfigError
from plugformer.blueprint import plan_model
from plugformer.composition.config import configure
from plugformer.composition.spec import kind_of
from plugformer.conformance.selection import option_sets
from plugformer.registry.discovery import installed
from plugformer.registry.kinds import KINDS, LISTS
from support.sampling import in_sample

SLOTS = (
    *("attention", "activation", "positional", "pattern", "backend", "block", "norm", "feedforward", "init"),
    *(kind.name for kind in KINDS.values() if kind.listed_as and kind.per_layer),
)
ARCHITECTURES = ("encoder_only", "decoder_only", "encoder_decoder")
CORE = {
    "attention": "single_head mha mqa gqa mla differential rnn lstm gated_delta mamba2 short_conv",
    "activation": "relu gelu gelu_tanh silu relu2 swiglu geglu clamped_swiglu",
    "positional": "none learned sinusoidal rope alibi t5",
    "pattern": "full local dilated longformer",
    "backend": "auto reference flash sparse",
    "block": "pre_norm post_norm parallel sandwich output_norm skip_first_norm conv_pre_norm",
    "norm": "layer rms",
    "feedforward": "mlp moe none",
    "init": "normal fan_in xavier",
    "modifier": "output_gate sinks soft_cap qk_norm_across_heads",
}
"""A new part need not be listed. Listing several makes the grid smaller again, but draws all of its rows afresh."""
SAMPLES = {"decoder_only": (1, 2), "encoder_only": (4, 1), "encoder_decoder": (8, 1)}
"""What is tried without --thorough: one core row in so many, and so many rows of each other part."""
BUILT_TOGETHER = (("attention=", "modifiers."), ("block=", "connections."))


def is_core(part):
    key, _, name = part[0].partition("=")
    if key.partition(".")[0] in LISTS:
        key, _, name = key.partition(".")
    return name in CORE.get(kind_of(key), "").split()


def bundled(slot):
    """Each bundled component of a slot, as overrides with its first example options."""
    entries = {name: entry for name, entry in installed()[kind_of(slot)].items() if entry.origin.bundled}
    if slot in LISTS.values():
        turned_on = [(e.kind.choosing(name), *option_sets(e.kind.key_for(name), e)[0]) for name, e in entries.items()]
        # Only core parts fill a row up, so no other list needs an entry for a layer that has none.
        return [("modifiers.sinks=false",), *turned_on] if slot == "modifier" else turned_on
    return [(f"{slot}={name}", *option_sets(slot, entry)[0]) for name, entry in entries.items()]


def flat(parts):
    return [override for part in parts for override in part]


@cache
def valid(architecture, *parts):
    """Some kinds may also refuse each other when they are built, which is too slow to try for every pair."""
    try:
        blueprint = plan_model(configure([f"architecture={architecture}", "depth=1", *flat(parts)]), None)
        if any(all(part[0].startswith(keys) for part in parts) for keys in BUILT_TOGETHER):
            blueprint.outline()
    except ConfigError:
        return False
    return True


def choices(architecture):
    slots = (*SLOTS, "cross_attention") if architecture == "encoder_decoder" else SLOTS
    return [[part for part in bundled(slot) if valid(architecture, part)] for slot in slots]


def valid_pairs(architecture):
    """Whether two parts fit each other does not depend on the architecture, so each pair is tried in one."""
    pairs = (pair for a, b in combinations(choices(architecture), 2) for pair in product(a, b))
    return {(a, b) for a, b in pairs if valid("encoder_decoder" if "cross_" in b[0] else "decoder_only", a, b)}


@cache
def pairwise(architecture):
    return covering_rows(choices(architecture), valid_pairs(architecture))


@cache
def introductions(architecture):
    """The rows in which some part is seen for the first time."""
    seen, rows = set(), []
    for row in pairwise(architecture):
        # Where two parts outside the core meet, each has rows of its own as well.
        if len(_outside_core(row)) < 2 and not seen.issuperset(row):
            seen.update(row)
            rows.append(row)
    return rows


def sampled(architecture):
    """The rows that are tried without --thorough. Every part is in one, and every pair of core parts in a decoder's."""
    (one_in, most), taken, rows = SAMPLES[architecture], Counter(), []
    for row in pairwise(architecture):
        newcomers = _outside_core(row)
        taken[newcomers] += 1
        if len(newcomers) == 1:
            chosen = taken[newcomers] <= most
        else:
            chosen = in_sample(row, 8 * one_in if newcomers else one_in, "architecture")
        if chosen or row in introductions(architecture):
            rows.append(row)
    return rows


def compositions(rows_of, architectures=ARCHITECTURES):
    """The overrides of each row that `pairwise`, `sampled` or `introductions` gives."""
    return [(f"architecture={name}", *flat(row)) for name in architectures for row in rows_of(name)]


def _outside_core(parts):
    return tuple(part for part in parts if not is_core(part))


def covering_rows(slots, pairs):
    """Rows in which each of the `pairs` meets. `slots` lists the parts that each slot can take."""
    allowed, by_newcomers = set(map(frozenset, pairs)), defaultdict(list)
    for pair in sorted(pairs):
        by_newcomers[_outside_core(pair)].append(pair)
    rows = []
    for newcomers, its_pairs in sorted(by_newcomers.items()):
        rows += _greedy_rows(its_pairs, slots, allowed, random.Random(str(newcomers) if newcomers else 0))
    return rows


def _greedy_rows(unmet, slots, allowed, generator):
    """Start from a pair that has not met yet, and fill each other slot with the core part that meets the most new ones.

    A slot in which nothing fits, such as the activation of a layer with no MLP, keeps its default.
    """
    rows = []
    while unmet:
        row, new = list(unmet[0]), set(map(frozenset, unmet))
        for options in slots:
            fitting = [o for o in options if is_core(o) and all(frozenset((o, part)) in allowed for part in row)]
            if fitting and not any(part in options for part in row):
                generator.shuffle(fitting)
                row.append(max(fitting, key=lambda o: sum(frozenset((o, part)) in new for part in row)))
        rows.append(row)
        unmet = [pair for pair in unmet if not set(pair) <= set(row)]
    return rows
