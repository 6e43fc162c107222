"""Which laws, on which compositions, show that a component is sound."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, get_args, get_origin

import torch

from plugformer.composition.builder import plain_backends
from plugformer.composition.overrides import key_of, quoted
from plugformer.composition.run import RUN_ROOTS
from plugformer.conformance import (
    backend_laws,
    kind_laws,
    model_laws,
    numerical_laws,
    run_laws,
    scan_laws,
    sequence_laws,
)
from plugformer.conformance.check import Check, Law
from plugformer.conformance.subject import Subject
from plugformer.registry.catalog import Registry
from plugformer.registry.discovery import installed
from plugformer.registry.entries import Entry
from plugformer.registry.errors import ConfigError, InputError, PluginError, suggest
from plugformer.registry.kinds import LISTS

TOKENWISE = ("norm", "activation", "feedforward", "embedding", "head", "init", "parametrization")
"""The kinds that have no say in what a backend is asked."""
SEVEN_LAWS = (
    *(sequence_laws.causality, sequence_laws.cache, sequence_laws.padding),
    *(model_laws.backends, model_laws.determinism, model_laws.saving),
    *(model_laws.gradients, numerical_laws.derivatives, model_laws.moving),
)
DEMANDING_OVERRIDES = {
    "attention": [["pattern=local", "pattern.window=3", "positional=alibi"]],
    "modifier": [["attention=gqa", "pattern=local", "pattern.window=3", "positional=alibi"], ["attention=mla"]],
    "backend": [
        ["attention=gqa", "pattern=longformer", "pattern.window=3", "positional=t5"],
        ["attention=mla", "pattern=dilated", "pattern.window=3", "positional=alibi"],
    ],
}
"""For each kind, other parts to check it with, which exercise more of it than the default model does."""
RUN_KINDS = tuple(LISTS.get(key, key) for key in RUN_ROOTS)
LAWS_WITHOUT_A_MODEL = {"importer": kind_laws.declining, "family": kind_laws.naming, "scan": scan_laws.recurrence}


def checks(
    target: str,
    *overrides: str,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    registry: Registry | None = None,
    tf32: bool = False,
) -> list[Check]:
    """Every check for `KIND=NAME`, or for all that a package registers. `overrides` may give options.

    `tf32` gives the tolerance for TF32, which the caller turns on.
    """
    registry = installed() if registry is None else registry
    make = partial(Subject, registry=registry, device=torch.device(device), dtype=dtype, tf32=tf32)
    parts = components_of(target, registry)
    return [check for kind, name in parts for check in _checks(kind, name, overrides, registry, make)]


def composition_checks(
    *overrides: str,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    registry: Registry | None = None,
    thorough: bool = True,
) -> list[Check]:
    """The seven laws, as far as they apply, for exactly one composition. Sizes default to those of a tiny model.

    Without `thorough` it is several times quicker: there is no training mode, and only the backends get long inputs.
    """
    subject = Subject(overrides, installed() if registry is None else registry, torch.device(device), dtype)
    return [Check(law if thorough else law.briefly(), subject) for law in _laws(subject)]


def components_of(target: str, registry: Registry) -> list[tuple[str, str]]:
    kind, equals, name = target.partition("=")
    if equals:
        listed, _, item = kind.partition(".")
        if listed in LISTS and name.lower() == "true":  # as other commands turn it on
            kind, name = LISTS[listed], item
        registry[kind].find(name)
        return [(kind, name)]
    packages: dict[str, list[tuple[str, str]]] = {}
    for kind, shelf in registry.components.items():
        for name, entry in shelf.items():
            for alias in {entry.origin.package, entry.cls.__module__.partition(".")[0]}:
                packages.setdefault(_normalised(alias), []).append((kind, name))
    for package, reason in registry.failures.items():
        if _normalised(package) == _normalised(target):
            raise PluginError(f"{package} failed to load: {reason}")
    if _normalised(target) not in packages:
        hint = f"Did you mean --plugin {target}?" if target.endswith(".py") else suggest(target, packages)
        raise ConfigError(f"'{target}' is neither KIND=NAME nor an installed plugin. {hint}")
    return list(dict.fromkeys(packages[_normalised(target)]))


def option_sets(key: str, entry: Entry) -> list[list[str]]:
    """The options to try: each set in `check_with` (or the defaults), and the first with its switches flipped."""
    examples = [dict(example) for example in entry.declares.check_with]
    flipped = {}
    for name, option in entry.options.items():
        if isinstance(option.default, bool):
            flipped[name] = not option.default
        elif get_origin(option.annotation) is Literal:
            flipped[name] = next((v for v in get_args(option.annotation) if v != option.default), option.default)
    if flipped | examples[0] not in examples:
        examples.append(flipped | examples[0])
    return [[f"{key}.{name}={_literal(value)}" for name, value in example.items()] for example in examples]


def _checks(
    kind: str, name: str, overrides: Sequence[str], registry: Registry, make: Callable[[list[str]], Subject]
) -> Iterator[Check]:
    if kind in LAWS_WITHOUT_A_MODEL:
        yield Check(LAWS_WITHOUT_A_MODEL[kind], make([f"{kind}={name}"]))
        return
    given = {key_of(text) for text in overrides}
    entry = registry[kind].find(name)
    variants = _variants(kind, name, entry, given)
    bundled = [[f"architecture={each}"] for each, its in registry["architecture"].items() if its.origin.bundled]
    architectures = [[]] if "architecture" in {kind, *given} else bundled
    refusals, fitting = [], 0
    for index, variant in enumerate(variants):
        for architecture in architectures:
            subject = make([*architecture, *variant, *overrides])
            try:
                laws = _laws_for_kind(kind, subject)
                if sequence_laws.cache in laws and entry.declares.graph_safe and kind_laws.replay.applies(subject):
                    laws.append(kind_laws.replay)
            except (ConfigError, InputError) as refusal:  # a refused combination breaks no law
                refusals.append(refusal)
                continue
            whole = index == 0 and model_laws.backends in laws
            if whole:
                laws += [law for law in (run_laws.training, run_laws.coordinates) if law.applies(subject)]
                laws += [backend_laws.serving] if kind == "backend" and not fitting else []
            fitting += bool(laws)
            if _tried_thoroughly(kind, architecture, variant, first=index == 0):
                yield from (Check(x.briefly() if x.number == 4 and kind in TOKENWISE else x, subject) for x in laws)
            else:
                yield from (Check(law.briefly(), subject) for law in laws if law is not numerical_laws.precision)
            # The backend law compares one full pass. The cache and padding are tried on each backend too.
            for backend in plain_backends(registry) if whole and "backend" not in {kind, *given} else ():
                twin = make([*subject.overrides, f"backend={backend}"])
                yield from (Check(law.briefly(), twin) for law in laws if law.number in (1, 2, 3, 5))
            if laws and kind in RUN_KINDS:
                return
    if not fitting and refusals:
        raise ConfigError(f"{variants[0][0]} fits no composition to check it in: {refusals[0]}")


def _tried_thoroughly(kind: str, architecture: list[str], variant: list[str], first: bool) -> bool:
    """Long inputs and training mode take most of the time, so a variant gets them only where they can show more."""
    if architecture == ["architecture=encoder_only"]:
        return first
    if architecture == ["architecture=encoder_decoder"]:
        return variant[0].startswith("cross_") or (first and kind in ("backend", "block"))
    return True


def _variants(kind: str, name: str, entry: Entry, given: set[str]) -> list[list[str]]:
    """Overrides for each way to try a component. The first has it alone, and starts by choosing it."""
    key, choice = entry.kind.key_for(name), entry.kind.choosing(name)
    if any(other.startswith(f"{key}.") for other in given):
        variants = [[choice]]
    else:
        variants = [[choice, *options] for options in option_sets(key, entry)]
    variants += [[*others, *variants[0]] for others in DEMANDING_OVERRIDES.get(kind, [])]
    if kind == "attention":
        variants.append([f"cross_{text}" for text in variants[0]])
    return variants


def _laws_for_kind(kind: str, subject: Subject) -> list[Law]:
    if kind in RUN_KINDS:
        run_laws.short_run(subject)
        return [run_laws.repeatability, *[run_laws.listening] * (kind == "callback")]
    laws = _laws(subject)
    if kind in ("decoding", "processor"):
        return [kind_laws.rows] if sequence_laws.cache in laws else []
    own = kind_laws.KIND_LAWS.get(kind, [])
    in_cross = any(text.startswith(f"cross_{kind}=") for text in subject.overrides)
    chosen = not in_cross or any(text.startswith(f"{kind}=") for text in subject.overrides)
    if model_laws.backends not in laws:  # it cannot be built
        return laws
    return [law for law in (*(own if chosen else ()), *laws, numerical_laws.precision) if law.applies(subject)]


def _laws(subject: Subject) -> list[Law]:
    subject.blueprint()
    try:
        return [law for law in SEVEN_LAWS if law.applies(subject)]
    except ConfigError:
        raise
    except Exception:  # the first law to build it will report this
        return [model_laws.determinism]


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_literal(item)}' for key, item in value.items())}}}"
    return (value if value.isidentifier() else quoted(value)) if isinstance(value, str) else json.dumps(value)


def _normalised(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()
