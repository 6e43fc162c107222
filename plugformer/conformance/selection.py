"""Which laws, on which compositions, show that a component is sound."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, get_args, get_origin

import torch

from plugformer.composition.overrides import key_of, quoted
from plugformer.composition.part_builder import plain_backends
from plugformer.composition.run import RUN_ROOTS
from plugformer.conformance import kind_laws, model_laws, sequence_laws
from plugformer.conformance.check import Check, Law
from plugformer.conformance.subject import Subject
from plugformer.registry.catalog import Registry
from plugformer.registry.discovery import installed
from plugformer.registry.entries import Entry
from plugformer.registry.errors import ConfigError, InputError, PluginError, suggest
from plugformer.registry.kinds import LISTS

TRYING_COMPANY = {
    "attention": [["pattern=local", "pattern.window=3", "positional=alibi"]],
    "modifier": [["attention=gqa", "pattern=local", "pattern.window=3", "positional=alibi"], ["attention=mla"]],
    "backend": [
        ["attention=gqa", "pattern=longformer", "pattern.window=3", "positional=t5"],
        ["attention=mla", "pattern=dilated", "pattern.window=3", "positional=alibi"],
    ],
}
"""Parts that ask more of a kind than the default model does."""


def checks(
    target: str,
    *overrides: str,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    registry: Registry | None = None,
) -> list[Check]:
    """Every check for `KIND=NAME`, or for all that a package registers. `overrides` may give options."""
    registry = installed() if registry is None else registry
    make = partial(Subject, registry=registry, device=torch.device(device), dtype=dtype)
    parts = components_of(target, registry)
    return [check for kind, name in parts for check in _checks(kind, name, overrides, registry, make)]


def composition_checks(
    *overrides: str,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    registry: Registry | None = None,
) -> list[Check]:
    """The seven laws, as far as they apply, for exactly one composition. Sizes default to those of a tiny model."""
    subject = Subject(overrides, installed() if registry is None else registry, torch.device(device), dtype)
    return [Check(law, subject) for law in _laws(subject)]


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
    if kind == "importer":
        yield Check(kind_laws.declining, make([f"importer={name}"]))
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
                if sequence_laws.cache in laws and entry.declares.graph_safe:
                    laws.append(kind_laws.replay)
            except (ConfigError, InputError) as refusal:  # a refused combination breaks no law
                refusals.append(refusal)
                continue
            fitting += bool(laws)
            yield from (Check(law, subject) for law in laws)
            # The backend law compares one full pass. The cache and padding are tried on each backend too.
            if index == 0 and "backend" not in {kind, *given} and model_laws.backends in laws:
                for backend in plain_backends(registry):
                    twin = make([*subject.overrides, f"backend={backend}"])
                    yield from (Check(law, twin) for law in laws if law.number in (1, 2, 3, 5))
            if laws and kind in RUN_ROOTS:
                return
    if not fitting and refusals:
        raise ConfigError(f"{variants[0][0]} fits no composition to check it in: {refusals[0]}")


def _variants(kind: str, name: str, entry: Entry, given: set[str]) -> list[list[str]]:
    """Overrides for each way to try a component. The first has it alone, and starts by choosing it."""
    key, choice = entry.kind.key_for(name), entry.kind.choosing(name)
    if any(other.startswith(f"{key}.") for other in given):
        variants = [[choice]]
    else:
        variants = [[choice, *options] for options in option_sets(key, entry)]
    variants += [[*company, *variants[0]] for company in TRYING_COMPANY.get(kind, [])]
    if kind == "attention":
        variants.append([f"cross_{text}" for text in variants[0]])
    return variants


def _laws_for_kind(kind: str, subject: Subject) -> list[Law]:
    if kind in RUN_ROOTS:
        kind_laws.short_run(subject)
        return [kind_laws.repeatability]
    laws = _laws(subject)
    if kind in ("decoding", "processor"):
        return [kind_laws.rows] if sequence_laws.cache in laws else []
    own = kind_laws.KIND_LAWS.get(kind, [])
    in_cross = any(text.startswith(f"cross_{kind}=") for text in subject.overrides)
    chosen = not in_cross or any(text.startswith(f"{kind}=") for text in subject.overrides)
    return [*(own if chosen else ()), *laws]


def _laws(subject: Subject) -> list[Law]:
    subject.blueprint()
    try:
        tokens, causal = subject.takes_tokens, subject.model.causal
    except ConfigError:
        raise
    except Exception:  # the first law to build it will report this
        return [model_laws.determinism]
    applies = {
        sequence_laws.causality: tokens and causal,
        sequence_laws.cache: tokens and causal and not subject.pools,
        sequence_laws.padding: tokens,
    }
    always = [model_laws.backends, model_laws.determinism, model_laws.saving, model_laws.gradients, model_laws.moving]
    return [law for law, wanted in applies.items() if wanted] + always


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_literal, value))}]"
    return (value if value.isidentifier() else quoted(value)) if isinstance(value, str) else json.dumps(value)


def _normalised(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()
