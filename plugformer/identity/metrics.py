"""What each of a run's metrics means, so that a report compares like with like."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from plugformer.components.seeds import stream
from plugformer.composition.spec import Choice
from plugformer.identity.hashing import digest, values_digest
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.training import MetricIdentity, Task

PER_TARGET = ("val_loss", "perplexity", "accuracy")


def metrics_of(directions: Mapping[str, str], lengths: Sequence[int], harness: Mapping[str, str]) -> dict[str, bool]:
    """Every metric of a run, with whether higher is better: its task's, also at `eval.lengths`, and the harness's."""
    suffixes = ["", *(f"@{length}" for length in lengths)]
    own = {name + suffix: better for suffix in suffixes for name, better in directions.items()}
    return {name: better == "higher" for name, better in {**own, **harness}.items()}


def metric_identities(
    choice: Choice, task: Task, at_lengths: Mapping[int, Task], data_hash: str, harness_targets: Mapping[str, str]
) -> dict[str, list[str]]:
    """The quantity, targets and unit of each of those metrics. The task, as `choice` gives it, is in the quantity."""
    options = {key: value for key, value in choice.pairs if key not in task.comparable_options}
    found = {}
    for suffix, its_task in [("", task), *((f"@{length}", other) for length, other in at_lengths.items())]:
        for name in its_task.metric_names:
            quantity, targets, unit = its_task.metric_identity(name) or _assumed(name, its_task, data_hash)
            found[name + suffix] = [f"{quantity}{suffix} of {choice.name} {digest(options)}", targets, unit]
    return found | {name: [name, targets, ""] for name, targets in harness_targets.items()}


def _assumed(metric: str, task: Task, data_hash: str) -> MetricIdentity:
    """The identity of a metric whose task does not give one."""
    quantity = "cross-entropy" if metric in ("val_loss", "perplexity", "bits_per_byte") else metric
    return MetricIdentity(quantity, digest(data_hash, _targets_hash(task) if metric in PER_TARGET else None))


def _targets_hash(task: Task) -> str:
    """Classes and tokens are counted, since their order follows the lengths. Other targets are hashed as they come."""
    counts = Counter[int]()

    def uncounted() -> Iterator[Tensor]:
        for batch in task.validation(64):
            if (targets := batch.get("targets")) is None:
                yield from batch.values()
            elif targets.is_floating_point():
                yield targets
            else:
                counts.update(targets[targets != IGNORED].tolist())

    with stream("validation"):
        others = values_digest(uncounted())
    return digest(sorted(counts.items()), others)
