"""A hub model's tokenizer. transformers reads its files once; after that it needs the tokenizers library alone."""

import json
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import tokenizers

from plugformer.components.architectures import Model
from plugformer.plugins.huggingface.chat_template import ChatTemplate
from plugformer.plugins.huggingface.hub import TOKENIZER_FILES, TOKENIZER_SETTINGS, Repository, library
from plugformer.registry.contracts.tokenizer import Encoding, Message, Offsets, Special, Tokenizer, with_opening
from plugformer.registry.errors import CheckpointError, InputError, brief

ROLES: dict[Special, tuple[str, ...]] = {
    "start": ("bos_token", "cls_token"),
    "separator": ("sep_token",),
    "eos": ("eos_token",),
    "mask": ("mask_token",),
}
ADDED: dict[Special, str] = {"start": "[START]", "separator": "[SEP]", "eos": "[EOS]", "mask": "[MASK]"}
PLAIN_TURNS = (
    "{% for m in messages %}{{ m.role + ':\\n' + m.content + (eos_token if m.role == 'assistant' else '\\n') }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
"""What `Tokenizer.chat` does under `plain_turns`, for transformers."""


class HubTokenizer(Tokenizer):
    """A Hugging Face tokenizer, from the Hub id or folder `source`. It is used as it is, and never trained."""

    learns_vocabulary = False
    check_with = ({"source": "sentence-transformers/all-MiniLM-L6-v2"},)

    def __init__(self, *, source: str) -> None:
        self.source = source
        self.backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        self.settings: dict[str, Any] = {}
        """Arguments for transformers' tokenizer class: special tokens, chat template and length."""
        self._size = 0
        self._template: ChatTemplate | None = None

    @classmethod
    def of(cls, repository: Repository) -> "HubTokenizer | None":
        if not any((repository.folder / name).is_file() for name in TOKENIZER_FILES):
            return None
        for name in ("tokenizer.json", *TOKENIZER_SETTINGS):
            repository.require_cached(name)
        auto = library().AutoTokenizer
        try:
            theirs = auto.from_pretrained(repository.folder, trust_remote_code=False)
            backend = theirs.backend_tokenizer
        except Exception as error:  # the tokenizers library raises plain Exception
            raise CheckpointError(
                f"The tokenizer of {repository.source} cannot be read ({brief(error)}). Copy or download its files "
                "again, or delete them in a copy of the folder to work with token ids."
            ) from None
        tokenizer = cls(source=repository.source)
        tokenizer.settings = {key: token for key, token in theirs.special_tokens_map.items() if key.endswith("_token")}
        for key in ("chat_template", "model_input_names", "model_max_length"):
            tokenizer.settings[key] = getattr(theirs, key)
        tokenizer._adopt(backend)
        return tokenizer

    @property
    def vocab_size(self) -> int:
        return self._size

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset(id for id, token in self.backend.get_added_tokens_decoder().items() if token.special)

    def fit(self, training: Iterable[str], held_out: Iterable[str]) -> None:
        if (loaded := HubTokenizer.of(Repository(self.source))) is None:
            raise CheckpointError(f"tokenizer.source={self.source} holds no tokenizer. Name a model that has one.")
        self.settings = loaded.settings
        self._adopt(loaded.backend)

    def encode(self, text: str) -> list[int]:
        return list(self._run(text, None, False).ids)

    def locate(self, text: str, tokens: Sequence[int]) -> Offsets:
        return list(self._run(text, None, False).offsets)

    def prepare(self, text: str, pair: str | None = None, *, offsets: bool = False) -> Encoding:
        found = self._run(text, pair, True)
        parts = [
            None if framing else part or 0
            for framing, part in zip(found.special_tokens_mask, found.sequence_ids, strict=True)
        ]
        return Encoding(found.ids, found.type_ids, parts, found.offsets if offsets else [])

    def bos_ids(self) -> list[int]:
        sample = self.prepare("a")
        return sample.ids[: len(list(takewhile(lambda part: part is None, sample.parts)))]

    def has_chat_template(self) -> bool:
        return bool(self.settings.get("chat_template"))

    def chat(self, messages: Sequence[Message]) -> list[int]:
        if not self.has_chat_template():
            return super().chat(messages)
        return with_opening(self.trained_opening, self.rendered(messages))

    def transcript(self, messages: Sequence[Message]) -> list[int]:
        if not self.has_chat_template():
            return super().transcript(messages)
        return with_opening(self.trained_opening, self.rendered(messages, asks=False))

    def rendered(self, messages: Sequence[Message], asks: bool = True) -> list[int]:
        """The chat template's tokens, without the trained opening. `asks` adds the generation prompt."""
        return self.encode(self.template.text(messages, asks))

    @property
    def template(self) -> ChatTemplate:
        if self._template is None:
            renderer = library().PreTrainedTokenizerFast(tokenizer_object=self.backend, **self.settings)
            self._template = ChatTemplate(renderer)
        return self._template

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=False))

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=True))

    def special(self, role: Special) -> int | None:
        names = [self.settings[key] for key in ROLES[role] if self.settings.get(key)]
        return self.backend.token_to_id(names[0]) if names else None

    def reserve(self, role: Special) -> int:
        if self.special(role) is None:
            self.settings[ROLES[role][0]] = ADDED[role]
            self.backend.add_special_tokens([tokenizers.AddedToken(ADDED[role], lstrip=role == "mask", special=True)])
            self._adopt(self.backend)
        token = self.special(role)
        assert token is not None
        return token

    def pipeline(self) -> str:
        return str(self.backend.to_str())

    def state(self) -> Any:
        return {"pipeline": self.pipeline(), "settings": self.settings}

    def restore(self, state: Any) -> None:
        self.settings = dict(state["settings"])
        self._adopt(tokenizers.Tokenizer.from_str(state["pipeline"]))

    def _adopt(self, backend: Any) -> None:
        backend.no_truncation()  # a stored limit would cut text silently
        backend.no_padding()
        self.backend = backend
        self._size = int(backend.get_vocab_size())
        self._template = None
        unknown = self.settings.get("unk_token")  # GPT-2 never gives an unknown token, and names its EOS as one
        self.unknown_id = (
            backend.token_to_id(unknown) if unknown not in (None, self.settings.get("eos_token")) else None
        )
        self.mask_text = self.settings.get("mask_token") or Tokenizer.mask_text

    def _run(self, text: str, pair: str | None, framed: bool) -> Any:
        try:
            return self.backend.encode(text, pair, add_special_tokens=framed)
        except (TypeError, UnicodeError):
            raise InputError("The text is not valid Unicode. Give it as UTF-8.") from None


def write(tokenizer: Tokenizer, model: Model, folder: Path) -> bool:
    """Save any tokenizer that has a `pipeline` where AutoTokenizer finds it. False if it has none."""
    if (pipeline := tokenizer.pipeline()) is None:
        return False
    backend = tokenizers.Tokenizer.from_str(pipeline)
    settings = tokenizer.settings if isinstance(tokenizer, HubTokenizer) else _add_reserved(tokenizer, model, backend)
    if model.causal and model.head.predicts_tokens and not model.reads_source:
        settings = settings | _frame_prompts(tokenizer, backend)
    backend.save(str(folder / "tokenizer.json"))
    # The one class name that versions 4 and 5 of transformers both know.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **{k: v for k, v in settings.items() if v is not None}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return True


def _frame_prompts(tokenizer: Tokenizer, backend: Any) -> dict[str, Any]:
    """Make `backend` frame a text as `Tokenizer.prompt` does. Returns a chat template that does too, if one is due."""
    opening = tokenizer.prompt("")
    names = [backend.id_to_token(token) for token in opening]
    if not isinstance(tokenizer, HubTokenizer) or tokenizer.prepare("a").ids != tokenizer.prompt("a"):
        lead = ["opening"] if opening else []
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*lead, "$A"],
            pair=[*lead, "$A", "$B:1"],
            special_tokens=[{"id": name, "ids": opening, "tokens": names} for name in lead],
        )
    opens = f"{{{{- {json.dumps(''.join(names))} }}}}"
    if tokenizer.plain_turns:
        return {"chat_template": opens + PLAIN_TURNS}
    if not isinstance(tokenizer, HubTokenizer):
        return {}
    if not isinstance(template := tokenizer.settings.get("chat_template"), str):
        return {}
    turn = [{"role": "user", "content": "a"}]
    lacks_opening = tokenizer.trained_opening and tokenizer.chat(turn) != tokenizer.rendered(turn)
    return {"chat_template": (opens if lacks_opening else "") + tokenizer.template.preamble() + template}


def _add_reserved(tokenizer: Tokenizer, model: Model, backend: Any) -> dict[str, Any]:
    """Give `backend` the special tokens and the framing of `Tokenizer.prepare`, and return their settings."""
    texts = {role: ADDED[role] for role in tokenizer.reserved}
    for role, text in texts.items():
        backend.add_special_tokens([tokenizers.AddedToken(text, lstrip=role == "mask" and tokenizer.joins_spaces)])
    start, separator, eos = (texts.get(role) for role in ("start", "separator", "eos"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[piece for piece in (start, "$A", eos) if piece],
        pair=[piece for piece in (start, "$A", separator, "$B:1", f"{eos}:1" if eos else None) if piece],
        special_tokens=[(text, tokenizer.special(role)) for role, text in texts.items()],
    )
    names = ["input_ids", "attention_mask"]
    if model.embedding.segment_count > 1:
        names.append("token_type_ids")
    return {ROLES[role][0]: text for role, text in texts.items()} | {"model_input_names": names}
