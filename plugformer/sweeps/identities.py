"""The identities of a sweep's metrics: as its arms store them or, in an older folder, as their settings imply."""

import json
from collections.abc import Sequence

from plugformer.registry.contracts.training import MetricIdentity
from plugformer.sweeps.manifest import Arm, problem_of


def identities_of(arms: Sequence[Arm]) -> list[dict[str, MetricIdentity]]:
    """If any arm lacks them, all go by their settings, so that old and new runs in one folder can still meet."""
    if all(arm.identities.keys() >= arm.metrics.keys() for arm in arms):
        return [{metric: MetricIdentity(*arm.identities[metric]) for metric in arm.metrics} for arm in arms]
    return [{metric: _implied(arm, metric) for metric in arm.metrics} for arm in arms]


def _implied(arm: Arm, metric: str) -> MetricIdentity:
    """What the bundled tasks would have stored. Where the settings leave a doubt, arms are kept apart."""
    name, at, length = metric.partition("@")
    task, problem = arm.settings.get("task"), json.dumps(problem_of(arm), sort_keys=True)
    loss = name in ("val_loss", "perplexity", "bits_per_byte")
    lossy = arm.settings.get("tokenizer") == "word"
    per_token = task == "mlm" or (loss and (name != "bits_per_byte" or lossy))
    cut = not at and (task == "mlm" or (task == "seq2seq" and loss))
    targets = f"{problem} {arm.settings.get('train.length') if cut else ''}"
    return MetricIdentity(("loss" if loss else name) + at + length, targets, arm.tokenizer if per_token else "")
