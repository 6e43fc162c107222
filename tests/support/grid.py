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

SLOTS = ("attention", "activation", "positional", "pattern", "backend", "block", "norm", "feedforward", "init")
ARCHITECTURES = ("encoder_only", "decoder_only", "encoder_decoder")


def bundled(slot):
    """Each bundled component of a slot, as overrides with its first example options."""
    entries = installed()[kind_of(slot)].items()
    return [(f"{slot}={name}", *option_sets(slot, entry)[0]) for name, entry in entries if entry.origin.bundled]


def flat(parts):
    return [override for part in parts for override in part]


@cache
def valid(*parts):
    try:
        plan_model(configure(["architecture=encoder_decoder", "depth=1", *flat(parts)]), None)
    except ConfigError:
        return False
    return True


def slots_of(architecture):
    return (*SLOTS, "cross_attention") if architecture == "encoder_decoder" else SLOTS


def valid_pairs(architecture):
    choices = map(bundled, slots_of(architecture))
    return {pair for a, b in combinations(choices, 2) for pair in product(a, b) if valid(*pair)}


@cache
def pairwise(architecture):
    """Greedy: start from a pair that has not met yet, and fill each other slot with what meets the most new ones."""
    generator, rows = random.Random(0), []
    choices = [bundled(slot) for slot in slots_of(architecture)]
    pairs = valid_pairs(architecture)
    allowed, unmet = set(map(frozenset, pairs)), sorted(pairs)
    while unmet:
        row, new = list(unmet[0]), set(map(frozenset, unmet))
        for options in choices:
            if not any(part in options for part in row):
                fitting = [o for o in options if all(frozenset((o, part)) in allowed for part in row)]
                generator.shuffle(fitting)
                row.append(max(fitting, key=lambda o: sum(frozenset((o, part)) in new for part in row)))
        rows.append(row)
        unmet = [pair for pair in unmet if not set(pair) <= set(row)]
    return rows
