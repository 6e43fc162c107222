"""Reading and writing a family's safetensors files."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Size, Tensor

from plugformer.plugins.huggingface.family import Family
from plugformer.plugins.huggingface.hub import Repository
from plugformer.plugins.huggingface.layouts import Place
from plugformer.registry.errors import CheckpointError

WEIGHTS = "model.safetensors"


class Stored(Mapping[str, Tensor]):
    """A repository's tensors, under the names that its family uses. Each is mapped from disk when it is asked for."""

    def __init__(self, repository: Repository, family: type[Family]) -> None:
        self.repository, self.family = repository, family

    @cached_property
    def index(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file, and its name there."""
        shards = self.repository.document(f"{WEIGHTS}.index.json")
        if (self.repository.folder / WEIGHTS).is_file() or shards is None:
            names = [WEIGHTS]
        elif isinstance(shards, dict) and isinstance(shards.get("weight_map"), dict):
            names = sorted({Path(str(name)).name for name in shards["weight_map"].values()})
        else:
            raise CheckpointError(f"{self.repository.folder / WEIGHTS}.index.json is damaged: it has no weight_map.")
        index: dict[str, tuple[Path, str]] = {}
        for path in map(self.repository.file, names):
            if not path.is_file():
                raise CheckpointError(
                    f"{self.repository.source} has no {path.name}. Pickled weights (.bin) are never read, since "
                    "they can run code: load and save them once with transformers, which writes safetensors."
                    if names == [WEIGHTS]
                    else f"{path} is missing, and {WEIGHTS}.index.json lists it. Copy or download it again."
                )
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
            except (OSError, SafetensorError) as error:
                raise CheckpointError(
                    f"{path} is truncated or damaged ({error}). Delete it, and copy or download it again."
                ) from None
            for key in keys:
                if index.setdefault(name := self.family.canonical(key), (path, key)) != (path, key):
                    raise CheckpointError(f"{path} holds {key}, which is also stored as {index[name][1]}.")
        return index

    def __getitem__(self, name: str) -> Tensor:
        # Opened each time: the pages of a mapping that stayed open would add up to a second copy of the model.
        path, key = self.index[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.index

    def __iter__(self) -> Iterator[str]:
        return iter(self.index)

    def __len__(self) -> int:
        return len(self.index)


def read(stored: Stored, family: Family, wanted: Mapping[str, Size]) -> Iterator[tuple[str, Tensor]]:
    """Our tensors in float32. Each is briefly in memory twice, so the largest come first, while there is most room."""
    places = {name: _found(family.place(name), stored) for name in wanted}
    pieces = [piece for place in places.values() for piece in place.pieces()]
    missing = {piece.names[0]: None for piece in pieces if not _present(piece, stored)}
    known = {name for piece in pieces for name in piece.names}
    ignored = re.compile("|".join(family.ignored))
    leftover = [stored.index[name][1] for name in stored if name not in known and not ignored.fullmatch(name)]
    faults = {"missing": [family.stored_name(name) for name in missing], "left over": leftover}
    if missing or leftover:
        listed = "; ".join(f"{what}: {_some(names)}" for what, names in faults.items() if names)
        source = stored.repository.source
        raise CheckpointError(f"The tensors of {source} do not fit its config.json ({family.architecture}); {listed}.")
    for name in sorted(wanted, key=lambda name: -wanted[name].numel()):
        place = places[name]
        tensor = torch.empty(wanted[name], dtype=torch.float32, device="cpu")
        for piece, target in zip(place.pieces(), tensor.unbind() if place.stacked else [tensor], strict=True):
            _fill(target, name, stored, piece)
        yield name, tensor


def _present(piece: Place, stored: Stored) -> list[str]:
    return [name for name in piece.names if name in stored]


def _found(place: Place, stored: Stored) -> Place:
    return place.otherwise if place.otherwise is not None and _present(place.otherwise, stored) else place


def _fill(target: Tensor, ours: str, stored: Stored, piece: Place) -> None:
    source = stored.repository.source
    theirs, *others = _present(piece, stored)
    for other in others if piece.twins else ():
        if not torch.equal(stored[theirs], stored[other]):
            raise CheckpointError(
                f"{source}: {stored.index[other][1]} differs from {stored.index[theirs][1]}, and the two should "
                "be tied. For a separate output matrix, set tie_word_embeddings to false in config.json."
            )
    raw = stored[theirs]
    try:
        tensor = piece.layout.read(raw, piece.part)
    except (RuntimeError, IndexError):
        tensor = None
    if tensor is None or tensor.shape != target.shape or not raw.is_floating_point():
        raise CheckpointError(
            f"{source}: {stored.index[theirs][1]} is {list(raw.shape)} of {raw.dtype}, which "
            f"does not give the {list(target.shape)} floats that config.json implies for {ours}."
        )
    target.copy_(tensor)


def write(tensors: Mapping[str, Tensor], family: Family, folder: Path) -> None:
    groups: dict[tuple[str, ...], list[tuple[Place, Tensor]]] = {}
    for name, tensor in tensors.items():
        place = family.place(name)
        tensor = tensor.detach().cpu()
        for piece, piece_tensor in zip(place.pieces(), tensor.unbind() if place.stacked else [tensor], strict=True):
            groups.setdefault(piece.names, []).append((piece, piece_tensor))
    written = {}
    for names, members in groups.items():
        members.sort(key=lambda member: member[0].part)
        tensor = members[0][0].layout.write([t for _, t in members]).contiguous()
        written[family.stored_name(names[0])] = tensor
        # transformers ties nothing in an untied model, so each name needs its own copy.
        if not family.tied:
            written |= {family.stored_name(name): tensor.clone() for name in names[1:]}
    try:
        save_file(written, folder / WEIGHTS, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
