"""Format 1 did not record what a run had read, but in a sweep the name of the run's folder is a hash of it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from torch import nn

from plugformer.composition.spec import Tree
from plugformer.identity.hashing import digest
from plugformer.identity.inputs import inputs_of
from plugformer.identity.parts import Part
from plugformer.identity.runs import arm_settings
from plugformer.registry.catalog import Registry
from plugformer.registry.sources import SOURCE_SUFFIXES
from plugformer.stored.format_1_code import old_digest
from plugformer.stored.formats import format_of
from plugformer.utils.storage import read_json

LAST_RELEASE = "1ebbdcf98e31dc6d"
"""The hash of plugformer's own source in the last release that wrote format 1."""


def read_the_same(
    path: Path, parts: Sequence[Part], model: nn.Module, registry: Registry, start: object, tokens: str, harness: object
) -> bool:
    """Whether nothing has changed that the `run.json` at `path` fails to record. `parts` are the chosen ones.

    The last three arguments stand for the weights that the run starts from, its tokenizer and its `eval.harness`.
    """
    record: Tree = read_json(path)
    if format_of(record, path) > 1:
        return True
    idle = any(hasattr(type(each), "after_update") and not hasattr(each, "counters") for each in model.modules())
    if idle or any(map(_reads_more_than_was_hashed, parts)):  # that release never called such an `after_update`
        return False
    entries = [entry for entry, _ in parts]
    if any("backends" in entry.needs for entry in entries):
        entries += registry["backend"].values()
    code = sorted({old_digest(entry.origin, entry.origin.version) or LAST_RELEASE for entry in entries})
    stamps = [stamp for entry, options in parts if entry.kind.name != "data" for stamp in _stamps(options.values())]
    settings = arm_settings(record["model"], {"callbacks": {}} | record["run"], record["data_hash"])
    fingerprint = digest(settings, code, start, tokens, stamps, harness)
    return path.parents[1].name == digest(fingerprint, record["device"], record["precision"])


def _reads_more_than_was_hashed(part: Part) -> bool:
    """The hash covered a plugin's source, and the single files that options named."""
    entry, options = part
    loaded = () if entry.origin.code is None else entry.origin.code.digests
    others = {name: value for name, value in options.items() if entry.kind.name != "data" and not _stamps([value])}
    return any(file.suffix not in SOURCE_SUFFIXES for file in loaded) or bool(inputs_of(entry, others))


def _stamps(values: Iterable[object]) -> list[tuple[str, int, int]]:
    stamps = []
    for value in values:
        with suppress(OSError, ValueError, RuntimeError):
            if isinstance(value, str) and (file := Path(value).expanduser()).is_file():
                stamps.append((file.name, file.stat().st_size, file.stat().st_mtime_ns))
    return stamps
