"""From a user's text to the ids that a model reads."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

from plugformer.components.architectures import Model
from plugformer.registry.contracts.tokenizer import Encoding, Offsets, Tokenizer
from plugformer.registry.errors import InputError
from plugformer.registry.limits import LONGEST_INPUT

NUMBER = re.compile(r"[^\s,]+")

log = logging.getLogger("plugformer")


class Ids(Tokenizer):
    """Stands in for a model that has no tokenizer: its text is ids, such as `5 6 7`."""

    def __init__(self, size: int) -> None:
        self.size = size

    @property
    def vocab_size(self) -> int:
        return self.size

    def fit(self, training: Iterable[str], held_out: Iterable[str]) -> None:
        """There is nothing to learn."""

    def encode(self, text: str) -> list[int]:
        try:
            ids = [int(word) for word in NUMBER.findall(text)]
        except ValueError:
            raise InputError(
                f"This model has no tokenizer, so its input is ids such as '5 6 7', not {text!r}."
            ) from None
        for token in ids:
            if not 0 <= token < self.size:
                raise InputError(f"token id {token} is out of range for vocab_size={self.size}.")
        return ids

    def locate(self, text: str, tokens: Sequence[int]) -> Offsets:
        return [match.span() for match in NUMBER.finditer(text)]

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))

    def state(self) -> Any:
        return None

    def restore(self, state: Any) -> None:
        """There is nothing to restore."""


def tokenizer_of(model: Model) -> Tokenizer:
    return Ids(model.spec.vocab_size) if model.tokenizer is None else model.tokenizer


def fitted(model: Model, encoding: Encoding, text: str, truncate: bool) -> Encoding:
    """An encoding that the model's first stack can read. A longer one is refused, or cut with a warning.

    One that is only longer than the model was trained on gets a warning, and is cut only on request.
    """
    limit, length = model.stacks[0].limit or LONGEST_INPUT, len(encoding.ids)
    usual = min(limit, tokenizer_of(model).trained_length or limit)
    if not length:
        raise InputError(f"The input {text!r} gives no tokens.")
    if length <= usual:
        return encoding
    reads = f"reads at most {limit:,}" if usual == limit else f"was trained on at most {usual:,}"
    problem = f"The input that starts {text[:30]!r} has {length:,} tokens, and this model {reads}."
    if truncate:
        log.warning("%s Its end is left out.", problem)
        return encoding.cut(usual)
    if length > limit:
        raise InputError(f"{problem} Shorten it, or add --truncate.")
    log.warning("%s The result may be poor. --truncate cuts it there.", problem)
    return encoding
