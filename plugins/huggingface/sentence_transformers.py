"""The files with which sentence-transformers says how to pool a model's vectors."""

from plugformer.plugins.huggingface.family import Documents, Tree
from plugformer.registry.errors import CheckpointError, brief
from plugformer.registry.limits import LONGEST_INPUT

MODES = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
ADVICE = "To load the transformer without sentence-transformers' steps, delete modules.json in a copy of the folder."


def head(documents: Documents, source: str) -> Tree | None:
    """The `pooled` head that modules.json describes; None if this is not a sentence model."""
    modules = documents("modules.json") or []
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds in ([], ["Transformer"]):
        return None
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise CheckpointError(
            f"{source}: modules.json lists {brief(', '.join(kinds))}, and only Transformer, Pooling, Normalize is "
            f"supported. {ADVICE}"
        )
    if (documents("sentence_bert_config.json") or {}).get("do_lower_case"):
        raise CheckpointError(f"{source}: do_lower_case=true in sentence_bert_config.json is not supported. {ADVICE}")
    if (pooling := documents(path := f"{modules[1]['path']}/config.json")) is None:
        raise CheckpointError(f"{source}: modules.json needs {path}, which is missing. {ADVICE}")
    flagged = [
        key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on
    ]
    named = pooling.get("pooling_mode") or [{v: k for k, v in FLAGS.items()}.get(flag, flag) for flag in flagged]
    if (mode := named if isinstance(named, str) else "+".join(named)) not in MODES:
        raise CheckpointError(
            f"{source}: the pooling mode {brief(repr(mode))} is not one of {', '.join(MODES)}. {ADVICE}"
        )
    return {"name": "pooled", "pooling": MODES[mode], "normalize": len(kinds) == 3}


def trained_length(documents: Documents) -> int | None:
    """Where sentence-transformers cuts this model's inputs. Its later versions keep that with the tokenizer."""
    if not documents("modules.json"):
        return None
    stored = (documents("sentence_bert_config.json") or {}).get("max_seq_length")
    length = stored or (documents("tokenizer_config.json") or {}).get("model_max_length")
    return length if isinstance(length, int) and 0 < length <= LONGEST_INPUT else None


def documents(options: Tree, dim: int, length: int | None = None) -> Tree:
    """Those files for a `pooled` head with these options."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if options["normalize"] else {})
    flags = {f"pooling_mode_{FLAGS[mode]}": ours == options["pooling"] for mode, ours in MODES.items()}
    return {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": dim, **flags},
        **({"sentence_bert_config.json": {"max_seq_length": length}} if length else {}),
    }
