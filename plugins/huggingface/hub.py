"""A model's files, in a folder or on the Hugging Face Hub."""

import errno
import json
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from plugformer.registry.errors import CheckpointError, brief

HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?", re.ASCII)
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
QUANTISERS_FILES = {"hf_quant_config.json": "ModelOpt", "quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}
"""Where some tools put their settings, in place of config.json."""
SMALL_FILES = (
    *TOKENIZER_FILES,
    *TOKENIZER_SETTINGS,
    *("config.json", "generation_config.json", "preprocessor_config.json", "model.safetensors.index.json"),
    *("merges.txt", "modules.json", "sentence_bert_config.json", "*Pooling/config.json", "chat_template.json"),
    *QUANTISERS_FILES,
)
FETCH_AGAIN = "Delete it, and copy or download it again."
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
NO_ROOM = re.compile("No space left on device|quota exceeded|not enough space on the disk", re.IGNORECASE)
"""The Xet client, which fetches large files, gives the system's words without its error number."""


def library(name: str = "transformers") -> Any:
    """A package of the `hf` extra, imported only now because it is slow to load."""
    try:
        return import_module(name)
    except ImportError as error:
        raise CheckpointError(
            f"Hugging Face models need the hf extra ({error}). Install it: pip install 'plugformer[hf]'"
        ) from None


def with_defaults(config: dict[str, Any], source: str) -> dict[str, Any]:
    """A copy of config.json in which transformers has filled in its defaults and updated the keys of version 4."""
    config = dict(json.loads(json.dumps(config), object_hook=_untagged))
    if config["model_type"] not in library().CONFIG_MAPPING:
        return config
    try:
        return dict(library().AutoConfig.for_model(**config).to_dict())
    except Exception as error:  # its validators have no common base
        raise CheckpointError(
            f"{source}: config.json is not valid ({brief(error)}). Correct it, or upgrade transformers if the model "
            "is newer than that."
        ) from None


def _untagged(value: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


class Repository:
    """Opening one downloads its small files. Weights come when they are asked for, from the same commit."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.folder = Path(source).expanduser()
        self.hub_id = None
        self.listing: set[str] | None = None
        """The names of the hub model's files, if the cache has a list of them."""
        if self.folder.is_dir():
            return
        if self.folder.exists():
            gguf = " GGUF is not read, so use the model that it was made from." if source.endswith(".gguf") else ""
            raise CheckpointError(f"{source} is a file. Name the folder that holds config.json and the weights.{gguf}")
        if not (match := HUB_ID.fullmatch(source)):
            raise CheckpointError(
                f"there is no folder {source}, and that is not a hub id such as org/name. Check the path."
            )
        library()
        self.hub_id, revision = match.groups()
        with library("huggingface_hub.utils").disable_progress_bars():
            self.folder = self._download("snapshot_download", revision=revision, allow_patterns=list(SMALL_FILES))
        self.listing = self._cached_listing()

    def document(self, name: str) -> Any:
        """The contents of a JSON file, or None if there is no such file."""
        self.require_cached(name)
        try:
            return json.loads((self.folder / name).read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{self.folder / name} is damaged ({brief(error)}). {FETCH_AGAIN}") from None

    def require_cached(self, name: str, assume_absent: bool = True) -> None:
        """Refuse to go on without a file that the hub has, since its settings would silently take their defaults.

        A cache that transformers filled may have no list of files. The file is then taken not to exist or, without
        `assume_absent`, the hub is asked.
        """
        if self.hub_id is None or (self.folder / name).is_file():
            return
        if self.listing is not None:
            may_exist = name in self.listing
        else:  # the client gives None unless it has noted that there is no such file
            noted = library("huggingface_hub").try_to_load_from_cache(self.hub_id, name, revision=self.folder.name)
            may_exist = not assume_absent and noted is None
        if may_exist:
            try:
                self.file(name)
            except CheckpointError as error:
                raise CheckpointError(
                    f"The cache lacks {name} of {self.source}, which may change its results, and it cannot be fetched "
                    f"now. Load the model once with the hub in reach, or do without the file: pretrained={self.folder}"
                ) from error

    def file(self, name: str) -> Path:
        if self.hub_id is not None and not (self.folder / name).is_file():
            return self._download("hf_hub_download", filename=name, revision=self.folder.name)
        return self.folder / name

    def _download(self, function: str, **arguments: Any) -> Path:
        hub, errors = library("huggingface_hub"), library("huggingface_hub.errors")
        try:
            return Path(getattr(hub, function)(self.hub_id, **arguments))
        except errors.RemoteEntryNotFoundError:
            return self.folder / str(arguments["filename"])  # the reader says what its absence means
        except errors.GatedRepoError:
            problem = "is gated. Accept its terms on the hub, and run `hf auth login`."
        except errors.RevisionNotFoundError:
            problem = f"has no revision {arguments['revision']}. Name a branch, tag or commit that it has."
        except Exception as error:  # the client's transport has changed between releases, and its errors with it
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if isinstance(error, errors.HFValidationError) or getattr(response, "status_code", 0) in (401, 403, 404):
                problem = "was not found. Check the spelling; for a private model, run `hf auth login`."
            elif getattr(error, "errno", None) in CANNOT_WRITE or NO_ROOM.search(str(error)):
                problem = (
                    f"cannot be stored in {library('huggingface_hub.constants').HF_HUB_CACHE} ({_first_line(error)}). "
                    "Set HF_HUB_CACHE to a folder that you can write to, and that has room."
                )
            elif function == "snapshot_download" and (folder := self._partial_snapshot(arguments["revision"])):
                return folder  # `require_cached` refuses it if a missing file matters
            else:
                problem = (
                    f"is not in the cache, and the hub cannot be reached ({_first_line(error.__cause__ or error)}). "
                    "Check the network and HF_HUB_OFFLINE, or name a folder that holds the model."
                )
        raise CheckpointError(f"there is no folder {self.source}, and the hub model {self.hub_id} {problem}")

    def _cached_listing(self) -> set[str] | None:
        hub = library("huggingface_hub")
        if not hasattr(hub, "get_cached_repo_tree"):  # earlier clients keep no list
            return None
        try:
            return {file.path for file in hub.get_cached_repo_tree(self.hub_id, revision=self.folder.name)}
        except library("huggingface_hub.errors").CachedRepoTreeNotFoundError:
            return None

    def _partial_snapshot(self, revision: str | None) -> Path | None:
        """Offline, the client refuses a snapshot that lacks a listed file. transformers fetches only those it reads."""
        config = library("huggingface_hub").try_to_load_from_cache(self.hub_id, "config.json", revision=revision)
        return Path(config).parent if isinstance(config, str) else None


def _first_line(error: BaseException) -> str:
    return brief(str(error).strip().partition("\n")[0])
