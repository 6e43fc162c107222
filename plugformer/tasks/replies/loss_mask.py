"""Loss masking for chat: a conversation as tokens in its chat template, with labels on the assistant's turns only."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from plugformer.data.readers.conversations import CONTINUES
from plugformer.registry.contracts.parts import IGNORED
from plugformer.registry.contracts.tokenizer import SAMPLE_CALL, THINK, THINK_END, Message, Tokenizer
from plugformer.registry.errors import InputError
from plugformer.tasks.replies.completeness import CompletenessCheck
from plugformer.tasks.replies.finding import ReplyFinder
from plugformer.tasks.replies.reasoning import in_field, inline

CALLS = ("tool_calls", "function_calls")
"""The second is OLMo's, which its template writes as it is."""
INLINED = f"The template has no field for reasoning, so {{:,}} replies have theirs between {THINK} and {THINK_END}."
UNCLOSED = "Warning: the template's prompt opens a thought, and {:,} replies have none, so they never close it."
UNSHOWN = "Warning: the template does not write tools, so {:,} replies that call none are learnt without their row's."
TURN_THINKING_ON = ' If thinking is off by default, give the row "chat_template_kwargs": {"enable_thinking": true}.'
UNASKED = "{:,} conversations open with the assistant's turn, which has no prompt and is not learnt."


class LabelledRow(NamedTuple):
    ids: list[int]
    labels: list[int]
    """Each id where it is to be learnt, and IGNORED elsewhere."""


class LossMasker:
    """Labels each reply as the template writes it, after the prompt that inference would give, or refuses it."""

    def __init__(self, tokenizer: Tokenizer, joins: bool) -> None:
        """With `joins`, a completion is joined directly to its prompt, without the template."""
        self.tokenizer, self.joins = tokenizer, joins
        self.finder = ReplyFinder(tokenizer)
        self._check = CompletenessCheck(self.finder)
        self._counts = Counter[str]()

    def rows(self, messages: Sequence[Message]) -> list[LabelledRow]:
        """One row, or more if the template rewrites earlier turns, so that each reply follows its real prompt."""
        if self.is_joined(messages):
            prompt = self.tokenizer.prompt(messages[0]["content"])
            reply = [*self.tokenizer.encode(self._inlined(messages[1])["content"]), self.tokenizer.reserve("eos")]
            return [LabelledRow(prompt + reply, [IGNORED] * len(prompt) + reply)]
        messages = [self._with_reasoning_placed(message) for message in messages]
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        learnt = [index for index in replies if messages[index].get("weight", 1)]
        self._counts[UNASKED] += 0 in learnt
        rows: list[LabelledRow] = []
        for index in replies:
            try:
                if 0 < index <= max(learnt, default=0) and self.tokenizer.has_chat_template():
                    self._check.check_outline(messages[: index + 1])
                if index == 0 or index not in learnt:
                    continue
                prompt, reply = self._checked_reply(messages[: index + 1])
            except InputError as error:
                may_be_off = "reasoning_content" in messages[index] and "chat_template_kwargs" not in messages[0]
                advice = TURN_THINKING_ON if may_be_off else ""
                raise InputError(f"message {index + 1} cannot be learnt: {error}{advice}") from None
            labels = rows.pop().labels if rows and prompt[: len(rows[-1].ids)] == rows[-1].ids else []
            rows.append(LabelledRow(prompt + reply, labels + [IGNORED] * (len(prompt) - len(labels)) + reply))
        return rows

    def is_joined(self, messages: Sequence[Message]) -> bool:
        return self.joins and len(messages) == 2 and bool(messages[1].get(CONTINUES)) and "tools" not in messages[0]

    def notes(self) -> list[str]:
        """Lines for the log on the rows so far."""
        return [note.format(count) for note, count in self._counts.items() if count]

    def _checked_reply(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        message = messages[-1]
        if not any(str(message.get(key, "")).strip() for key in ("content", "reasoning_content", *CALLS)):
            raise InputError('it would teach an empty reply. Remove it, or give it "weight": 0.')
        prompt, reply = self.finder.split(messages)
        if not self.tokenizer.has_chat_template():
            if any(message.get(key) for key in CALLS):
                raise InputError(
                    "only a chat template can write its tool call, and this model has none. Use a chat model."
                )
        else:
            self._check.check_reply(message, reply)
        if tool := self._check.unshown_tool(messages, prompt):
            if any(turn.get(key) for turn in messages for key in CALLS):
                raise InputError(
                    f"the template leaves the tool {tool} out of its prompt. Describe the tools in a system message, "
                    "or use a model whose template writes them."
                )
            self._counts[UNSHOWN] += 1
        opens_thought = self.finder.decode(prompt[-len(THINK) - 4 :]).rstrip().endswith(THINK)
        self._counts[UNCLOSED] += opens_thought and THINK_END not in self.finder.decode(reply)
        return prompt, reply

    def _with_reasoning_placed(self, message: Message) -> Message:
        """Reasoning goes in the template's field for it if there is one, and otherwise inline."""
        if "reasoning_content" not in message and THINK_END not in message["content"]:
            return message
        return in_field(message) if self._has_reasoning_field else self._inlined(message)

    def _inlined(self, message: Message) -> Message:
        self._counts[INLINED] += "reasoning_content" in message
        return inline(message)

    @cached_property
    def _has_reasoning_field(self) -> bool:
        """Some templates write it only beside a call, or only with thinking turned on."""
        asked = {"role": "user", "content": "a", "chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
        for reply in ({"content": "a"}, {"content": "", "tool_calls": [SAMPLE_CALL]}):
            replies = ({"role": "assistant", "reasoning_content": text, **reply} for text in "as")
            with suppress(InputError):
                one, other = (self.tokenizer.transcript([asked, each]) for each in replies)
                if one != other:
                    return True
        return False
