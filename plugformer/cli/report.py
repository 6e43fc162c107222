"""plugformer report"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from plugformer.cli.shared import console
from plugformer.composition.overrides import as_tree
from plugformer.composition.sweep import resolve_sweep
from plugformer.registry.errors import ConfigError, InputError
from plugformer.sweeps.manifest import MANIFEST, Sweep
from plugformer.sweeps.reporting.files import FILES, write_report
from plugformer.sweeps.reporting.run_discovery import gather
from plugformer.sweeps.reporting.summary import Summary, summarise
from plugformer.sweeps.reporting.terminal import show


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the folder of `ablate`, of `train -m`, or of any runs"
    )
    parser.add_argument(
        "keys", nargs="*", metavar="metric=NAME", help="compare by another metric, such as val_loss@256"
    )


def run(args: Namespace) -> int:
    keys, folder = as_tree(args.keys), args.folder.expanduser()
    if idle := keys.keys() - {"metric"}:
        raise ConfigError(f"{min(idle)} would do nothing in report. It takes only metric=NAME.")
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the out= folder of `plugformer ablate` or `train -m`.")
    publish(Sweep.read(folder) if (folder / MANIFEST).exists() else gather(folder), folder, resolve_sweep(keys).metric)
    return 0


def publish(sweep: Sweep, folder: Path, metric: str | None = None) -> Summary:
    summary, screen = summarise(sweep, folder, metric), console()
    write_report(summary, folder)
    show(summary, screen)
    screen.print(
        f"\nWrote {folder / 'report.html'}, and {', '.join(sorted(FILES.keys() - {'report.html'}))}.", soft_wrap=True
    )
    return summary
