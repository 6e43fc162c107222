"""When two runs are the same: as one arm of a sweep, as a finished run to reuse, and as a run to resume.

All three go by what each run key declares that it affects, in `composition/run.py`.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from plugformer.composition.overrides import key_of, root_of
from plugformer.composition.run import Affects, RunSpec, keys_affecting
from plugformer.composition.spec import Choice, Tree
from plugformer.identity.code import code_digest
from plugformer.identity.hashing import digest, file_stamp
from plugformer.registry.catalog import Registry
from plugformer.registry.discovery import installed
from plugformer.registry.kinds import KINDS, LISTS

DATA_HASH = "data.hash"
PROBLEM_ROOTS = ("task", "data")
"""The keys that say what is learnt. A report's sections are named after them."""
ALWAYS_FINGERPRINTED = {
    "": "task data tokenizer optimizer schedule pretrained device precision compile parallel deterministic",
    "train.": "steps batch_size length lr warmup clip accumulate activation_checkpointing freeze diagnostics tokens "
    "flops seconds tokens_per_parameter",
    "eval.": "every lengths harness harness_path harness_limit harness_shots harness_length",
}
"""Never add to this. Any other run key enters a fingerprint only where it is not at its default, so that a new key
leaves the folders of stored sweeps their names."""


def dotted(tree: Mapping[Any, Any], prefix: str = "") -> Tree:
    """Nested settings by the keys of the command line, where `norm: {name: rms}` is `norm`."""
    flat: Tree = {}
    for key, value in tree.items():
        if prefix[:-1].rpartition(".")[2] in LISTS and value == {}:  # turned on, with no option to show for it
            flat[f"{prefix}{key}"] = True
        elif isinstance(value, Mapping):
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[prefix[:-1] if prefix and key == "name" else f"{prefix}{key}"] = value
    return flat


def arm_settings(model: Tree, run: Tree, data_hash: str) -> Tree:
    """What makes a run belong to an arm, by dotted key: all that can affect a figure, except the seed."""
    known = installed()["callback"]
    callbacks = {
        name: its for name, its in run["callbacks"].items() if not (name in known and known[name].cls.logs_only)
    }
    settings = dotted(json.loads(json.dumps(model | run | {"callbacks": callbacks}, default=repr)))
    left_out = {"seed", *keys_affecting(Affects.NOTHING)}
    return {key: value for key, value in settings.items() if key not in left_out} | {DATA_HASH: data_hash}


def problem_of(settings: Tree) -> Tree:
    """Those of an arm's settings that say what it learns."""
    return {key: value for key, value in settings.items() if key.partition(".")[0] in PROBLEM_ROOTS}


def significant_overrides(overrides: Iterable[str]) -> list[str]:
    """Without Hydra's own, and those that affect no figure, such as `out`."""
    incidental = keys_affecting(Affects.NOTHING)
    return [text for text in overrides if key_of(text) not in incidental and root_of(text) != "hydra"]


def fingerprint(
    settings: Tree,
    choices: Sequence[tuple[str, Choice]],
    registry: Registry,
    *,
    start: object,
    tokens: str,
    harness: object,
) -> str:
    """A hash of all that decides a run's result but its seed. It names the run's folder, so no result goes stale.

    To the arm's `settings` it adds the code of the chosen parts and the files that their options name. `start`,
    `tokens` and `harness` stand for the weights that it starts from, its tokenizer and the rows of `eval.harness`.
    """
    entries = [registry[kind].find(choice.name) for kind, choice in choices]
    if any("backends" in entry.needs for entry in entries):
        entries += registry["backend"].values()
    code = sorted({code_digest(entry.origin) for entry in entries})
    # Options may name files, such as word vectors. The data has a hash of its own.
    texts = [value for kind, choice in choices if kind != "data" for _, value in choice.pairs if isinstance(value, str)]
    stamps = [stamp for text in texts if (stamp := file_stamp(text))]
    return digest(_without_unused_keys(settings), code, start, tokens, stamps, harness)


def _without_unused_keys(settings: Tree) -> Tree:
    always = {prefix + name for prefix, names in ALWAYS_FINGERPRINTED.items() for name in names.split()}
    defaults = {key: value for key, value in dotted(RunSpec().to_data()).items() if key not in always}
    return {key: value for key, value in settings.items() if key not in defaults or value != defaults[key]}


def why_another_run(stored: Tree, now: Tree, *, extends: bool, scored: bool) -> str | None:
    """Why the run that `now` records cannot resume the `stored` one; None if it can.

    If it `extends` that run, their lengths may differ. Until that run is `scored`, so may how it is to be scored.
    """
    if stored.get("data_hash") != now["data_hash"]:
        return "the data has changed"
    free = {"data", *keys_affecting(Affects.NOTHING, Affects.SPEED, Affects.PROCEDURE)}  # the data's files may move
    if extends:
        free.update(keys_affecting(Affects.LENGTH))
    if not scored:
        free.update(keys_affecting(Affects.FINAL_SCORES))
    before, after = (dotted(record["run"] | record["model"]) for record in (stored, now))
    changes = [
        f"{key} was {before[key]} and is now {value}"
        for key, value in after.items()
        if before.get(key, value) != value and not _is_within(key, free)
    ]
    changes += _parts_turned_on_or_off(stored["run"], now["run"], free)
    if not changes and stored["model"] != now["model"]:
        return "the model has changed"
    if not changes and scored and _harness_rows(stored) != _harness_rows(now):
        return "the tasks of eval.harness have changed"
    code = stored["plugin_code"]
    changes += [f"the code of {n} has changed" for n, new in now["plugin_code"].items() if code.get(n, new) != new]
    return "; ".join(changes[:3]) or None


def _parts_turned_on_or_off(before: Tree, after: Tree, free: set[str]) -> list[str]:
    """The changes that show in no key that both runs hold. A kind at its default may be missing from either."""
    changes = []
    for key in (kind.key for kind in KINDS.values() if kind.part_of == "run" and kind.key not in free):
        other_list = key in LISTS and list(before.get(key, ())) != list(after.get(key, ()))
        if other_list or (key in before) != (key in after):
            changes.append(f"{key} was {before.get(key, 'the default')} and is now {after.get(key, 'the default')}")
    return changes


def _is_within(key: str, roots: set[str]) -> bool:
    return key in roots or key.partition(".")[0] in roots


def _harness_rows(record: Tree) -> list[Any]:
    return [record["metric_identities"][name] for name in record["harness_metrics"]]
