"""A stand-in for a model, which makes up its answers and notes what it is asked. Importing this needs the harness."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import LM

from plugformer.zero_shot.adapter import generation_settings


class Rehearsal(LM):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.characters: set[str] = set()
        self.most_generated = 0

    def loglikelihood(self, requests: Sequence[Any]) -> list[Any]:
        return self._answer(requests, (-1.0, False))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[Any]:
        return self._answer(requests, -1.0)

    def generate_until(self, requests: Sequence[Any]) -> list[Any]:
        self.most_generated = max(generation_settings(request.args[1]).most for request in requests)
        return self._answer(requests, "an answer")

    def _answer(self, requests: Sequence[Any], answer: Any) -> list[Any]:
        self.characters.update(*(text for request in requests for text in request.args if isinstance(text, str)))
        return [answer] * len(requests)
