"""The task of a model that is only scored by `eval.harness`."""

from collections.abc import Iterator
from typing import Any, NoReturn

from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Batch, Forward, Task
from plugformer.registry.errors import ConfigError
from plugformer.tasks.checks import check_decoder, check_token_model


class HarnessOnly(Task):
    """Evaluation on the benchmarks of `eval.harness` alone, with no data or metrics of its own.

    It is the default for a model that is only to be scored on those.
    """

    metric_names = {}
    decodes = False
    content_hash = "none"

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.restored:
            raise ConfigError("task=harness scores a trained model by its own tokenizer. Add pretrained=FOLDER.")
        self.tokenizer = tokenizer

    def model_settings(self) -> dict[str, Any]:
        return {}

    def check(self, model: Any) -> None:
        check_decoder(model, "harness")
        check_token_model(model, 1, "task=harness")

    def batch(self, seed: int, step: int, size: int) -> NoReturn:
        raise ConfigError("task=harness has nothing to train on. Set train.steps=0, or choose another task.")

    def validation(self, size: int) -> Iterator[Batch]:
        return iter(())

    def loss(self, model: Forward, batch: Batch) -> NoReturn:
        self.batch(0, 0, 0)
