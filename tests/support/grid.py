"""A small set of compositions, drawn from the registry, in which every valid pair of components meets."""

import random
from functools import cache
from itertools import combinations, product

from plugformer import ConfigError
from plugformer.blueprint import plan_model
from plugformer.composition.config import configure
from plugformer.composition.spec import kind_of
from plugformer.conformance.selection import option_sets
from plugformer.registry.discovery import installed

SLOTS = (
    *("attention", "activation", "positional", "pattern", "backend", "block", "norm", "feedforward", "init"),
    "modifier",
)
ARCHITECTURES = ("encoder_only", "decoder_only", "encoder_decoder")


def bundled(slot):
    """Each bundled component of a slot, as overrides with its first example options."""
    entries = {name: entry for name, entry in installed()[kind_of(slot)].items() if entry.origin.bundled}
    if slot == "modifier":  # a layer may also have none
        turned_on = [(e.kind.choosing(name), *option_sets(e.kind.key_for(name), e)[0]) for name, e in entries.items()]
        return [("modifiers.sinks=false",), *turned_on]
    return [(f"{slot}={name}", *option_sets(slot, entry)[0]) for name, entry in entries.items()]


def flat(parts):
    return [override for part in parts for override in part]


@cache
def valid(architecture, *parts):
    """Attentions and modifiers may also refuse when they are built, which is too slow to try for every pair."""
    try:
        blueprint = plan_model(configure([f"architecture={architecture}", "depth=1", *flat(parts)]), None)
        if all(part[0].startswith(("attention=", "modifiers.")) for part in parts):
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
    """Greedy: start from a pair that has not met yet, and fill each other slot with what meets the most new ones.

    A slot in which nothing fits, such as the activation of a layer with no MLP, keeps its default.
    """
    generator, rows, slots, pairs = random.Random(0), [], choices(architecture), valid_pairs(architecture)
    allowed, unmet = set(map(frozenset, pairs)), sorted(pairs)
    while unmet:
        row, new = list(unmet[0]), set(map(frozenset, unmet))
        for options in slots:
            fitting = [o for o in options if all(frozenset((o, part)) in allowed for part in row)]
            if fitting and not any(part in options for part in row):
                generator.shuffle(fitting)
                row.append(max(fitting, key=lambda o: sum(frozenset((o, part)) in new for part in row)))
        rows.append(row)
        unmet = [pair for pair in unmet if not set(pair) <= set(row)]
    return rows
