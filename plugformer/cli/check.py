"""plugformer check"""

import json
import time
from argparse import ArgumentParser, Namespace

from plugformer.composition.overrides import key_of
from plugformer.conformance import Check, LawBroken, checks
from plugformer.conformance.selection import components_of
from plugformer.registry.errors import ConfigError, PluginError
from plugformer.training.hardware import Hardware

HARDWARE_KEYS = ("device", "precision", "threads")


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
    outcomes = []
    for component in components:
        started = time.perf_counter()
        try:
            found = checks(component, *options, device=hardware.device, dtype=hardware.dtype)
        except ConfigError as error:
            if "=" in (args.target or ""):
                raise
            outcomes.append({"component": component, "checks": 0, "broken": {}, "skipped": str(error)})
            report = f"not checked: {error}"
        else:
            broken = _broken(found)
            outcomes.append({"component": component, "checks": len(found), "broken": broken})
            laws = ", ".join(dict.fromkeys(check.law.name for check in found))
            passed = f"{component}: {len(found)} checks passed in {time.perf_counter() - started:.1f} s ({laws})"
            report = "\n".join(f"FAILED {component}: {message}\n" for message in broken.values()) or passed
        if not args.json:
            print(report, flush=True)
    if args.json:
        print(json.dumps(outcomes, indent=2))
    return int(any(outcome["broken"] for outcome in outcomes) or not any(outcome["checks"] for outcome in outcomes))


def _broken(found: list[Check]) -> dict[str, str]:
    """The first failure of each law, in the laws' order."""
    broken: dict[str, str] = {}
    for check in sorted(found, key=lambda check: check.law.number or 0):
        if check.law.name not in broken:
            try:
                check()
            except LawBroken as error:
                broken.setdefault(error.law.name, str(error))
    return broken
