"""Checkpoints: safetensors plus JSON. Loading one never unpickles, imports by name or resolves `${...}`."""

import json
import shutil
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from plugformer.components.skeleton.model import Model
from plugformer.composition.spec import Choice, Tree
from plugformer.provenance import plugins_used, with_same_plugins
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.discovery import installed
from plugformer.registry.errors import CheckpointError
from plugformer.storage import replacing, write_json

FORMAT = 1
DESCRIPTION, WEIGHTS = "plugformer.json", "model.safetensors"


def save(model: nn.Module, folder: str | PathLike[str], registry: Registry | None = None) -> None:
    """Write the model's spec, weights and tokenizer, and a record of the plugins that it needs."""
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    if not isinstance(model, Model) or model.spec is None:
        raise CheckpointError("Only a model from plugformer.build or plugformer.load can be saved.")
    folder = Path(folder)
    if (folder / "config.json").exists() and not (folder / DESCRIPTION).exists() and (folder / WEIGHTS).exists():
        raise CheckpointError(f"{folder} holds another library's {WEIGHTS}, which would be lost. Choose a new folder.")
    spec = replace(model.spec, start_token=model.start_token, eos=model.eos, max_new_tokens=model.max_new_tokens)
    choices, tokenizer = list(spec.choices()), None
    if model.tokenizer is not None:
        choices.append(("tokenizer", model.tokenizer.choice))
        tokenizer = model.tokenizer.choice.to_data()
    description = {
        "format": FORMAT,
        "plugins": plugins_used(choices, installed() if registry is None else registry),
        "model": spec.to_data(),
        "tokenizer": tokenizer,
        "tokenizer_state": None if model.tokenizer is None else model.tokenizer.state(),
        "tokenizer_reserved": [] if model.tokenizer is None else model.tokenizer.reserved,
    }
    try:
        json.dumps(description)
        with replacing(folder / WEIGHTS) as temporary:
            save_file({name: t.detach().cpu().contiguous() for name, t in tensors_of(model).items()}, temporary)
        write_json(folder / DESCRIPTION, description)
        shutil.copymode(folder / DESCRIPTION, folder / WEIGHTS)  # safetensors ignores the umask
    except (OSError, SafetensorError, TypeError) as error:
        raise CheckpointError(f"Cannot write a checkpoint to {folder}: {error}") from error


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The live parameters and persistent buffers. A tensor that is tied under several names comes once."""
    first_names = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return dict(reversed(first_names.values()))


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    base: Tree
    tokenizer: Tokenizer | None

    @classmethod
    def open(cls, source: str | PathLike[str], registry: Registry) -> "Checkpoint":
        """Read the description, and no weights. `source` is a checkpoint, or the folder of the run that wrote one."""
        folders = [Path(source).expanduser(), Path(source, "checkpoint").expanduser()]
        folder = next((folder for folder in folders if (folder / DESCRIPTION).is_file()), None)
        if folder is None:
            raise CheckpointError(f"pretrained={source}: there is no {DESCRIPTION} there. Name a checkpoint's folder.")
        try:
            description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8-sig"))
            if description["format"] > FORMAT:
                raise CheckpointError(
                    f"{folder} has format {description['format']}, and this release reads {FORMAT}. Upgrade it."
                )
            stored = {"model": description["model"], "tokenizer": description["tokenizer"]}
            stored = with_same_plugins(stored, description["plugins"], registry, str(folder))
            tokenizer = stored["tokenizer"] and _tokenizer(
                stored["tokenizer"], description["tokenizer_state"], registry
            )
            if tokenizer:
                tokenizer.reserved = tuple(description["tokenizer_reserved"])
            return cls(folder, dict(stored["model"]), tokenizer)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"{folder / DESCRIPTION} is damaged: {error!r}") from error

    def weights(self) -> dict[str, Tensor]:
        try:
            return load_file(self.folder / WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{self.folder / WEIGHTS} is missing or damaged: {error}") from error

    def load_into(self, model: Model) -> None:
        """Give the model these weights, in their stored type."""
        stored, wanted = self.weights(), tensors_of(model)
        faults = [f"{name} is missing" for name in wanted if name not in stored]
        faults += [f"{name} has no place" for name in stored if name not in wanted]
        faults += [
            f"{name} is {list(stored[name].shape)} and not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in stored and stored[name].shape != tensor.shape
        ]
        if faults:
            more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise CheckpointError(
                f"The weights in {self.folder} do not fit this composition: {'; '.join(faults[:3])}{more}. "
                "Leave out the overrides that change the weights."
            )
        for name, tensor in wanted.items():
            tensor.data = stored[name]


def _tokenizer(choice: Tree, state: Any, registry: Registry) -> Tokenizer:
    entry = registry["tokenizer"].find(choice["name"])
    options = entry.check({key: value for key, value in choice.items() if key != "name"}, "tokenizer")
    tokenizer: Tokenizer = entry.create(options)
    tokenizer.choice, tokenizer.restored = Choice(choice["name"], tuple(options.items())), True
    tokenizer.restore(state)
    return tokenizer
