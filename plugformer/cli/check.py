"""plugformer check"""

import json
import time
from argparse import ArgumentParser, Namespace
from collections import Counter

from plugformer.composition.overrides import key_of
from plugformer.composition.spec import Tree
from plugformer.conformance import Check, LawBroken, checks
from plugformer.conformance.selection import components_of
from plugformer.registry.errors import ConfigError, PluginError
from plugformer.training.hardware import Hardware

HARDWARE_KEYS = ("device", "precision", "threads")
Skipped = list[tuple[Check, str]]
"""Each with its reason."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", metavar="KIND=NAME | PACKAGE", help="default: all in the --plugin files")
    parser.add_argument("options", nargs="*", metavar="KEY=VALUE", help="options or other parts to check it with")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace) -> int:
    targets = [args.target] if args.target else [plugin.stem for plugin in args.workspace.plugins]
    if not targets:
        raise ConfigError("Say what to check: KIND=NAME, as in norm=rms, or an installed plugin's name.")
    machine = [text for text in args.options if key_of(text) in HARDWARE_KEYS]
    config = args.workspace.configure(["precision=float32", *machine])
    hardware, options = Hardware.choose(config.run), [text for text in args.options if text not in machine]
    try:
        components = [f"{kind}={name}" for target in targets for kind, name in components_of(target, config.registry)]
    except PluginError as error:
        print(f"FAILED: {error}")
        return 1
    outcomes: list[Tree] = []
    for component in components:
        started = time.perf_counter()
        try:
            found = checks(component, *options, device=hardware.device, dtype=hardware.dtype)
        except ConfigError as error:
            if "=" in (args.target or ""):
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
        if not args.json:
            print(report, flush=True)
    if args.json:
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
