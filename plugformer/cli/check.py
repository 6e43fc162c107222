"""plugformer check"""

import json
import math
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import closing
from pathlib import Path

from plugformer.composition.overrides import key_of
from plugformer.composition.run import RUN_ROOTS, hardware_keys
from plugformer.composition.spec import Tree
from plugformer.conformance import Check, LawBroken, checks
from plugformer.conformance.coordinates import WIDTHS, measure_coordinates
from plugformer.conformance.device.plan import Plan
from plugformer.conformance.device.report import Report
from plugformer.conformance.device.worker import supervised
from plugformer.conformance.selection import components_of
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError, PluginError
from plugformer.training.devices.hardware import Hardware

Skipped = list[tuple[Check, str]]
"""Each with its reason."""


def add_arguments(parser: ArgumentParser) -> None:
    default = "default: all in the --plugin files; or with device=cuda alone, plugformer itself on this machine"
    parser.add_argument("target", nargs="?", metavar="KIND=NAME | PACKAGE", help=default)
    parser.add_argument("options", nargs="*", metavar="KEY=VALUE", help="options or other parts to check it with")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--coordinates", action="store_true", help="only the coordinate check, of the composition as it is given"
    )
    parser.add_argument("--draw", type=Path, metavar="FILE.png", help="with --coordinates, plot each layer's output")
    parser.add_argument("--only", default="", metavar="TEXT", help="of a device's cases, those with this in their name")


def run(args: Namespace) -> int:
    words = [args.target, *args.options] if args.target else []
    if args.draw is not None and not args.coordinates:
        raise ConfigError("--draw plots the coordinate check. Add --coordinates.")
    if args.coordinates:
        return _check_coordinates(words, args)
    machine = [text for text in words if "=" in text and key_of(text) in hardware_keys()]
    target, *options = [text for text in words if text not in machine] or [""]
    if args.workspace.plugins and args.target in machine and "=" in target:  # an option for the files' parts
        target, options = "", [target, *options]
    targets = [target] if target else [plugin.stem for plugin in args.workspace.plugins]
    if not targets and not machine:
        raise ConfigError(
            "Say what to check: KIND=NAME, as in norm=rms, or an installed plugin's name. "
            "device=cuda or device=cpu alone checks plugformer itself on this machine."
        )
    if targets and args.only:
        raise ConfigError("--only chooses among the cases of a device's check, which names no part. Leave it out.")
    config = args.workspace.configure(["precision=float32", *machine])
    hardware = Hardware.choose(config.run)
    if not targets:
        narrowed = "precision" in map(key_of, machine)
        return _check_device(Plan.of(hardware, narrowed, args.only), args.json)
    with hardware.in_force():
        return _check_parts(targets, options, hardware, config.registry, args.json)


def _check_coordinates(overrides: list[str], args: Namespace) -> int:
    if args.only:
        raise ConfigError("--only would do nothing beside --coordinates. Leave it out.")
    config = args.workspace.configure(overrides).for_model("check", *RUN_ROOTS)
    with Hardware.choose(config.run).in_force():
        found = measure_coordinates(overrides, args.workspace.configure)
    if args.draw is not None:
        from plugformer.conformance.coordinate_plot import draw_coordinates  # matplotlib is slow to import

        draw_coordinates(found, args.draw)
    if args.json:
        sizes = {path: [x if math.isfinite(x) else None for x in its] for path, its in found.sizes.items()}
        print(json.dumps({"widths": WIDTHS, "sizes": sizes, "growing": found.growing}, indent=2))
    else:
        hint = "" if config.given("parametrization") else ". That is to be expected without parametrization=mup"
        print(f"FAILED coordinates: {found}{hint}." if found.growing else f"coordinates: {found}.")
    return int(bool(found.growing))


def _check_device(plan: Plan, as_json: bool) -> int:
    """Progress goes to stderr, so that stdout is the report alone."""
    if not (cases := plan.cases()):
        raise ConfigError(f"--only '{plan.only}': no case has that in its name. A report's failures give such names.")
    found = Report(plan, cases)
    print(f"{len(cases):,} cases. Ctrl-C stops early, and still prints the report.", file=sys.stderr)
    try:
        with closing(supervised(plan)) as outcomes:
            for outcome in outcomes:
                for line in found.add(outcome):
                    print(line, file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        found.interrupted = True
    print(json.dumps(found.to_data(), indent=2) if as_json else found.markdown())
    return 1 if found.failures else 130 if found.interrupted else int(not found.passed)


def _check_parts(targets: list[str], options: list[str], hardware: Hardware, registry: Registry, as_json: bool) -> int:
    try:
        components = [f"{kind}={name}" for target in targets for kind, name in components_of(target, registry)]
    except PluginError as error:
        failure = {"component": " ".join(targets), "checks": 0, "passed": 0, "broken": {"loading": str(error)}}
        print(json.dumps([failure], indent=2) if as_json else f"FAILED: {error}")
        return 1
    outcomes: list[Tree] = []
    for component in components:
        started = time.perf_counter()
        try:
            found = checks(component, *options, device=hardware.device, dtype=hardware.dtype, tf32=hardware.tf32)
        except ConfigError as error:
            if "=" in targets[0]:
                raise
            outcomes.append({"component": component, "checks": 0, "passed": 0, "broken": {}, "skipped": str(error)})
            report = f"not checked: {error}"
        else:
            passed, skipped, broken = _run(found)
            unrun = {"skipped_checks": {str(check): reason for check, reason in skipped}}
            outcomes.append(
                {"component": component, "checks": len(found), "passed": len(passed), "broken": broken} | unrun
            )
            report = _report(component, passed, skipped, broken, time.perf_counter() - started)
        if not as_json:
            print(report, flush=True)
    if as_json:
        print(json.dumps(outcomes, indent=2))
    tried = [outcome for outcome in outcomes if outcome["checks"]]
    return int(not tried or any(outcome["broken"] or not outcome["passed"] for outcome in tried))


def _run(found: list[Check]) -> tuple[list[Check], Skipped, dict[str, str]]:
    """Those that passed, those that did not run in full, and the first failure of each law, in the laws' order."""
    passed, skipped, broken = [], [], dict[str, str]()
    for check in sorted(found, key=lambda check: check.law.number or 0):
        if check.law.name not in broken:
            try:
                if (reason := check.run()) is None:
                    passed.append(check)
                else:
                    skipped.append((check, reason))
            except LawBroken as error:
                broken.setdefault(error.law.name, str(error))
    return passed, skipped, broken


def _report(component: str, passed: list[Check], skipped: Skipped, broken: dict[str, str], seconds: float) -> str:
    laws = ", ".join(dict.fromkeys(check.law.name for check in passed))
    also = f", {len(skipped)} skipped in whole or in part," if skipped else ""
    lines = [f"FAILED {component}: {message}\n" for message in broken.values()]
    if not passed:
        lines += [] if broken else [f"FAILED {component}: no check ran in full."]
    elif not broken:
        lines.append(f"{component}: {len(passed)} checks passed{also} in {seconds:.1f} s ({laws})")
    for name, count in Counter(check.law.name for check, _ in skipped).items():
        reason = next(reason for check, reason in skipped if check.law.name == name)
        lines.append(f"  skipped {name} ({count}): {reason}")
    return "\n".join(lines)
