"""Finding out which examples a task reads, and how long they are in its batches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from plugformer.registry.contracts.data import Data, Example, ExampleData
from plugformer.registry.contracts.tokenizer import Tokenizer
from plugformer.registry.contracts.training import Task
from plugformer.registry.errors import InputError
from plugformer.registry.limits import LONGEST_DEFAULT_LENGTH

MOST_MARKUP = 1024
"""How many tokens a task may add to an example, as a prompt template does, and still be measured."""
USUAL_MARKUP = 64
"""The tokens that are allowed for that where the batches do not show it, as they are padded and have no mask."""


class _Asked(BaseException):
    """Ends a task's constructor once it has said which fields it wants. No `except Exception` there may catch it."""


def task_or_fields(create: Callable[[], Task], data: Data | None) -> Task | tuple[str, ...]:
    """The fields that a task asks its `data` for or, if it reads no examples, the task that `create` then makes."""
    if not isinstance(data, ExampleData):
        return create()

    def examples(fields: tuple[str, ...]) -> NoReturn:
        raise _Asked(*fields)

    data.fingerprint()  # it may cover the source's attributes, so it is settled before one is added
    own = vars(data).get("examples")
    vars(data)["examples"] = examples
    try:
        return create()
    except _Asked as asked:
        return asked.args
    finally:
        del vars(data)["examples"]
        if own is not None:
            vars(data)["examples"] = own


def measured(kind: type[Task], create: Callable[[int], Task], data: Data | None, length: int) -> Task:
    """The task with its `longest_example`. One that reads no examples has none, and is made at `length`.

    Where a task does not measure its examples, they are counted here: all the tokens in an example's fields, and as
    many again as the task adds to the longest example in validation.
    """
    if kind.measures_examples:
        return create(LONGEST_DEFAULT_LENGTH)
    if isinstance(fields := task_or_fields(lambda: create(length), data), Task):
        return fields
    assert isinstance(data, ExampleData)
    training, held_out = data.examples(fields)
    ample = min(_longest([*training, *held_out], None)[0] + MOST_MARKUP, LONGEST_DEFAULT_LENGTH)
    task = create(ample)
    in_training, in_validation = (_longest(split, task.tokenizer) for split in (training, held_out))
    widest = max((_widest_row(batch) for batch in task.validation(64)), default=0)
    markup = max(0, widest - in_validation[0]) if 0 < widest < ample - 1 else USUAL_MARKUP
    tokens, where = max(in_training, in_validation)
    task.longest_example = tokens + markup + 1, where  # a shift for next-token targets takes one
    return task


def _longest(examples: Sequence[Example], tokenizer: Tokenizer | None) -> tuple[int, str]:
    return max(((_tokens_in(example.values, tokenizer), example.where) for example in examples), default=(0, ""))


def _tokens_in(value: Any, tokenizer: Tokenizer | None) -> int:
    """A text gets one more for a separator. Without a tokenizer that can encode it, each byte counts as a token."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(_tokens_in(item, tokenizer) for item in value)
    if not isinstance(value, str):
        return 1
    if tokenizer is not None:
        with suppress(InputError):  # it was not fitted to such fields as labels
            return len(tokenizer.encode(value)) + 1
    return len(value.encode()) + 1


def _widest_row(batch: Mapping[str, Any]) -> int:
    widths = [0]
    for ids, mask in (("inputs", "mask"), ("source", "source_mask")):
        if ids in batch and batch[ids].ndim > 1:
            widths.append(int(batch[mask].sum(-1).max()) if mask in batch else batch[ids].shape[1])
    return max(widths)
