"""The tokenizer contract: between text and token ids."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from plugformer.registry.errors import InputError, PluginError

Special = Literal["start", "separator", "eos", "mask"]
Offsets = list[tuple[int, int]]
Message = dict[str, Any]
"""A turn of a conversation: its `role` and its `content`, and whatever else a template may read."""

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
"""What the first bytes of a character decode to, until the rest arrive."""


@dataclass(frozen=True)
class Encoding:
    """A text or a pair as a model reads it. Each list has one item for each token."""

    ids: list[int]
    segments: list[int]
    parts: list[int | None]
    """Which text a token came from, 0 or 1; None for those that frame the texts."""
    offsets: Offsets
    """Each token's characters in its text, if they were asked for. A framing token has (0, 0)."""

    def cut(self, limit: int) -> "Encoding":
        """At most `limit` tokens. The longer text loses its end, and the framing stays."""
        sizes, room = [self.parts.count(0), self.parts.count(1)], limit - self.parts.count(None)
        if sum(sizes) <= room:
            return self
        if room < 1:
            raise InputError(f"A length of {limit} leaves no room for text beside the special tokens. Raise it.")
        second = min(sizes[1], max(room // 2, room - sizes[0]))
        left, kept = [room - second, second], []
        for index, part in enumerate(self.parts):
            if part is not None:
                left[part] -= 1
            if part is None or left[part] >= 0:
                kept.append(index)
        columns: list[Any] = [self.ids, self.segments, self.parts, self.offsets]
        return Encoding(*([column[index] for index in kept] if column else [] for column in columns))


def with_opening(opening: Sequence[int] | None, ids: list[int]) -> list[int]:
    """`ids` after `opening`, which is not repeated if the text spells it out, as a chat template may."""
    opening = list(opening or ())
    return ids if ids[: len(opening)] == opening else opening + ids


class Tokenizer(ABC):
    """Define the abstract methods. Special tokens, pairs and offsets then work without more code."""

    choice: Any = None
    """The name and options that it was made from. The framework sets this, and saves it with `state`."""
    learns_vocabulary = True
    """False if its vocabulary owes nothing to the text that `fit` is given, so that it can go with ready-made ids."""
    restored = False
    """True if it came with a checkpoint, in which case a task must not fit it again."""
    reserved: tuple[Special, ...] = ()
    """The special tokens that `reserve` has put after the vocabulary. The framework saves this too."""
    mask_text = "[MASK]"
    """What stands for the mask token in a text given to `prepare`."""
    joins_spaces = False
    """True if a word's token holds the space before it, so that a mask hides that space too."""
    unknown_id: int | None = None
    """The token that stands for whatever is not in the vocabulary, if there is one."""
    trained_opening: tuple[int, ...] | None = None
    """The tokens that opened each text when its model was trained here. The framework sets and saves this."""
    trained_length: int | None = None
    """The most tokens that its model was trained to read, where that is known. The framework saves this too."""
    plain_turns = False
    """True if it has no chat template, and its model learnt conversations in the plain one. This is saved too."""

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @abstractmethod
    def fit(self, training: Iterable[str], held_out: Iterable[str]) -> None:
        """Learn a vocabulary from `training`. Only the alphabet may be taken from `held_out`."""

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def state(self) -> Any:
        """What `fit` learnt, as JSON data."""

    @abstractmethod
    def restore(self, state: Any) -> None: ...

    @property
    def total_size(self) -> int:
        """The number of ids, reserved ones included: a model's `vocab_size`."""
        return self.vocab_size + len(self.reserved)

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset(range(self.vocab_size, self.total_size))

    def special(self, role: Special) -> int | None:
        return self.vocab_size + self.reserved.index(role) if role in self.reserved else None

    def reserve(self, role: Special) -> int:
        """The id of a special token, which is added if there is none. Call it after `fit`."""
        if (token := self.special(role)) is not None:
            return token
        self.reserved = (*self.reserved, role)
        return self.total_size - 1

    def prepare(self, text: str, pair: str | None = None, *, offsets: bool = False) -> Encoding:
        """start, text, separator, pair, EOS, with those of the special tokens that this tokenizer has."""
        if pair is not None and self.special("separator") is None:
            raise InputError("This model was not trained on pairs: its tokenizer has no separator. Give one text.")
        layout: list[tuple[int, Special | None]] = [(0, "start"), (0, None)]
        layout += [(0, "eos")] if pair is None else [(0, "separator"), (1, None), (1, "eos")]
        whole = Encoding([], [], [], [])
        for segment, role in layout:
            if role is None:
                ids, spans = self._masked((pair or "") if segment else text, offsets)
            else:
                ids, spans = ([], []) if (token := self.special(role)) is None else ([token], [(0, 0)])
            whole.ids.extend(ids)
            whole.segments.extend([segment] * len(ids))
            whole.parts.extend([segment if role is None else None] * len(ids))
            whole.offsets.extend(spans if offsets else ())
        return whole

    def bos_ids(self) -> list[int]:
        """What this tokenizer itself puts before every text."""
        return [] if (start := self.special("start")) is None else [start]

    def prompt(self, text: str) -> list[int]:
        """The ids that a decoder continues from: the start of a document, opened as in training and not closed."""
        return with_opening(self.bos_ids() if self.trained_opening is None else self.trained_opening, self.encode(text))

    def chat(self, messages: Sequence[Message]) -> list[int]:
        """A conversation in the model's own template, up to where the reply begins."""
        if not self.plain_turns:
            raise InputError("This model's tokenizer has no chat template. Use `plugformer generate`, or a chat model.")
        ids, pending = self.prompt(""), ""
        for message in messages:
            pending += f"{message['role']}:\n"
            if message["role"] == "assistant":
                ids, pending = ids + self.encode(pending) + self._reply(message), ""
            else:
                pending += f"{message['content']}\n"
        return ids + self.encode(f"{pending}assistant:\n")

    def transcript(self, messages: Sequence[Message]) -> list[int]:
        """A conversation that ends in a reply, with all that the template puts after that."""
        return self.chat(messages[:-1]) + self._reply(messages[-1])

    def has_chat_template(self) -> bool:
        """Whether it has a template of its own, as opposed to the plain one that `chat` falls back on."""
        return type(self).chat is not Tokenizer.chat

    def text(self, tokens: Sequence[int]) -> str:
        """`decode` without the special tokens, or ids beyond the vocabulary that a larger model may produce."""
        size = self.vocab_size
        return self.decode([token for token in tokens if token < size])

    def locate(self, text: str, tokens: Sequence[int]) -> Offsets:
        """The characters behind each of `encode(text)`. Override it if decoding does not give the text back."""
        spans: Offsets = []
        end = 0
        for stop in range(1, len(tokens) + 1):
            waiting = list(tokens[len(spans) : stop])
            piece = self.decode(waiting)
            if piece.endswith(UNFINISHED) and stop < len(tokens) and self.encode(piece) != waiting:
                continue
            start = end
            while not text.startswith(piece, start):
                if not text[start : start + 1].isspace():
                    raise PluginError(
                        f"{type(self).__name__} decodes {piece!r}, which is not in the text. Define locate."
                    )
                start += 1
            end = start + len(piece)
            spans += [(start, end)] * len(waiting)
        return spans

    def pipeline(self) -> str | None:
        """This tokenizer in the JSON format of the tokenizers library, if it has such a form. `export` writes it."""
        return None

    def _reply(self, message: Message) -> list[int]:
        return [*self.encode(message["content"]), self.reserve("eos")]

    def _masked(self, text: str, offsets: bool) -> tuple[list[int], Offsets]:
        mask = self.special("mask")
        pieces = [text] if mask is None else text.split(self.mask_text)
        ids: list[int] = []
        spans: Offsets = []
        position = 0
        for number, piece in enumerate(pieces, 1):
            masked = number < len(pieces)
            shown = piece.removesuffix(" ") if masked and self.joins_spaces else piece
            ids += (tokens := self.encode(shown))
            if offsets:
                spans += [(position + start, position + end) for start, end in self.locate(shown, tokens)]
            position += len(piece) + len(self.mask_text)
            if masked and mask is not None:
                ids.append(mask)
                spans.append((position - len(self.mask_text), position))
        return ids, spans
