"""A data mixture: several sources, each with a sampling weight."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from plugformer.data.readers.files import reader_of
from plugformer.identity.data import mixture_digest
from plugformer.registry.contracts.data import Data, Mixture
from plugformer.registry.discovery import installed
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import MERGED, Option, Positive

EXAMPLE = "data.sources.web.path=web.jsonl data.sources.web.weight=3"


class WeightedSources(Mixture):
    """A weighted mixture of named `sources`, each of which is validated separately.

    Each has a `weight` and its reader's options. The reader is the source's `name`, or else follows from the suffix of
    its `path`.
    """

    check_with = ({"sources": {"a": {"name": "pydoc"}, "b": {"name": "pydoc", "weight": 2}}},)

    def __init__(self, *, sources: Annotated[dict[str, Any], MERGED]) -> None:
        self.sources = {name: _source(name, given) for name, given in sources.items() if given is not None}
        if not self.sources:
            raise ConfigError(f"data=mixture has no sources. Add each as in {EXAMPLE}.")

    def parts(self) -> Mapping[str, tuple[Data, float]]:
        total = sum(weight for _, weight in self.sources.values())
        return {name: (data, weight / total) for name, (data, weight) in sorted(self.sources.items())}

    def fingerprint(self) -> str | None:
        return mixture_digest(self)


def _source(name: str, given: Any) -> tuple[Data, float]:
    key = f"data.sources.{name}"
    if not re.fullmatch(r"[\w-]+", name):
        raise ConfigError(f"{key}: a source's name is made of letters, digits, '_' and '-', since metrics carry it.")
    if not isinstance(given, str | Mapping):
        raise ConfigError(f"{key}={given}: a source has keys of its own, as in {EXAMPLE}.")
    options = {"name": given} if isinstance(given, str) else dict(given)
    weight = Option("weight", Positive).check(options.pop("weight", 1.0), f"{key}.weight")
    if weight == float("inf"):
        raise ConfigError(f"{key}.weight must be finite.")
    path = Path(str(options["path"])).expanduser() if "path" in options else None
    if (reader := options.pop("name", None) or (path and reader_of(path))) is None:
        raise ConfigError(f"{key} does not say how it is read. Add {key}.name=text, jsonl or another reader.")
    entry = installed()["data"].find(str(reader), key)
    if issubclass(entry.cls, Mixture):
        raise ConfigError(f"{key} is a mixture itself. List its sources beside the others.")
    return entry.create(entry.check(options, key)), weight
