"""How texts were opened in training, for a checkpoint that does not store that.

Such a model saw EOS before each packed document, and nothing before a single stream, whatever its tokenizer adds.
"""

import json
import logging
from functools import cache
from pathlib import Path

from plugformer.composition.spec import Tree
from plugformer.registry.contracts.tokenizer import Tokenizer


def packed_documents(record: Tree) -> bool:
    return any("validation tokens, packed from" in note for note in record.get("notes", ()))


def inferred_opening(folder: Path, description: Tree, tokenizer: Tokenizer) -> tuple[int, ...] | None:
    """From the record of the run that wrote it, or else from the model. None leaves prompts to the tokenizer."""
    model, eos, record = description["model"], tokenizer.special("eos"), _record(folder)
    if model["architecture"]["name"] in ("encoder_only", "encoder_decoder"):
        return None
    trained = record is not None and record["run"]["train"]["steps"] > 0
    if record is not None and trained and eos is not None and packed_documents(record):
        return (eos,)
    if record is None and eos is not None and description.get("origin") is not None:
        _admit_guess(folder, eos)
    if description.get("origin") is not None or (record is not None and record["run"]["task"]["name"] != "lm"):
        return None
    if eos is not None and model["start_token"] == eos:  # as a model that was new when it met documents has
        return (eos,)
    return () if trained else None


@cache
def _admit_guess(folder: Path, eos: int) -> None:
    logging.getLogger("plugformer").warning(
        "%s does not say how its texts were opened, so they are opened as its tokenizer does. If it was trained on "
        'documents, add "trained_opening": [%d] to its plugformer.json. If not, "trained_opening": null says so.',
        folder,
        eos,
    )


def _record(folder: Path) -> Tree | None:
    try:
        record: Tree = json.loads((folder.resolve().parent / "run.json").read_text("utf-8-sig"))
        ours = folder.resolve().name in ("checkpoint", "best") and record["run"]["train"]["steps"] >= 0
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return record if ours else None
