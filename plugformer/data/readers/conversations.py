"""Chat and instruction data as lists of messages: the OpenAI, ShareGPT, Alpaca and prompt/completion formats."""

import json
import re
from contextlib import suppress
from typing import Any

from plugformer.registry.contracts.tokenizer import Message
from plugformer.registry.errors import InputError

MESSAGES = ("messages",)
"""The fields that a task asks for to get conversations."""
NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "query"),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "reply": ("completion", "output", "response", "answer"),
    "system": ("system", "system_prompt"),
}
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
"""Other names for roles, as ShareGPT has them."""
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
FORMS = "messages; prompt and completion; or instruction, input and output"
CONTINUES = "continues"
"""Marks a completion, which follows straight on from its prompt where there is no template."""


def named_by_position(count: int) -> tuple[str, ...]:
    """The fields that one, two or three unnamed columns are taken to hold."""
    if not 1 <= count <= 3:
        raise InputError(f"data.columns has {count} entries, and a conversation is made of: {FORMS}.")
    return [MESSAGES, ("prompt", "completion"), ("instruction", "input", "output")][count - 1]


def as_messages(row: Any, where: str) -> tuple[list[Message] | None, str]:
    """The conversation in a row, or None if a prompt or a reply is empty; and a line on what was read."""
    if isinstance(row, list):
        turns = all(isinstance(item, dict) for item in row)
        row = {"messages": row} if turns else dict(zip(named_by_position(len(row)), row, strict=True))
    keys = {str(key).strip().casefold(): key for key in row}
    used = {}  # the row's key for each field
    for field, names in NAMES.items():
        if candidates := [keys[name] for name in names if name in keys]:
            used[field] = next((key for key in candidates if row[key] is not None), candidates[0])
    values = {field: row[key] for field, key in used.items()}
    # Where a row has both, the prompt only repeats the instruction in some model's template, so it is not read.
    question = "instruction" if "instruction" in used else "prompt"
    asking = [field for field in (question, "input") if field in used]
    if "messages" in used and (values["messages"] is not None or "reply" not in used):
        fields, messages = ["messages"], _turns(values["messages"], where)
    elif "reply" in used and asking:
        fields = [*asking, "reply"]
        messages = _prompt_and_reply(
            [values[field] for field in asking], values["reply"], "instruction" not in used, where
        )
    else:
        raise InputError(
            f"{where} has {', '.join(map(repr, row))}, and a conversation is made of: {FORMS}. If they have other "
            "names here, give those in data.columns=[...]."
        )
    if messages and messages[0]["role"] != "system" and (system := _text(values.get("system"), where)).strip():
        messages.insert(0, {"role": "system", "content": system})
    read = [used[field] for field in ("system", *fields) if field in used]
    unread = [str(key) for key in row if key and key not in read]
    summary = f"conversations from {', '.join(read)}."
    if unread:
        summary += f" Not read: {', '.join(unread[:8])}."
    empty = any(not message["content"].strip() and "tool_calls" not in message for message in messages[-2:])
    if empty or not messages:
        return None, summary
    return messages, summary


def _prompt_and_reply(prompts: list[Any], reply: Any, continues: bool, where: str) -> list[Message]:
    """A prompt and its reply as messages. Either may be a list of messages; the prompt's are not trained on."""
    prompts, reply = [_parse_if_messages(prompts[0]), *prompts[1:]], _parse_if_messages(reply)
    if isinstance(prompts[0], list):
        asked = [{**turn, "weight": 0} for turn in _turns(prompts[0], where)]
    else:
        given = [_text(prompt, where) for prompt in prompts]
        texts = list(filter(str.strip, given)) if given[0].strip() else []  # an input asks nothing by itself
        asked, continues = [{"role": "user", "content": "\n\n".join(texts)}], continues and len(texts) == 1
    if isinstance(reply, list):
        return [*asked, *_turns(reply, where)]
    marks = {CONTINUES: True} if continues and not isinstance(prompts[0], list) else {}
    return [*asked, {"role": "assistant", "content": _text(reply, where), **marks}]


def _parse_if_messages(value: Any) -> Any:
    """The messages, if `value` is a JSON list of them as a CSV cell would hold it; otherwise `value` itself."""
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)"', value):
        with suppress(ValueError, RecursionError):
            if all(isinstance(turn, dict) and "role" in turn for turn in json.loads(value)):
                return json.loads(value)
    return value


def _turns(value: Any, where: str) -> list[Any]:
    if isinstance(value, str) and value.strip():  # a cell of a table
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{where}: the messages are text that is not JSON: {value[:60]}") from None
    if not isinstance(value := value or [], list) or not all(isinstance(turn, dict) for turn in value):
        raise InputError(f"{where}: expected a list of messages, each with a role and content, not {str(value)[:60]}.")
    return [_turn(turn, where) for turn in value]


def _turn(turn: dict[str, Any], where: str) -> dict[str, Any]:
    """Other keys, such as `tool_calls`, are kept for the template. Parquet fills in missing ones with nulls."""
    rest = {key.casefold(): value for key, value in turn.items() if value is not None}
    named = str(rest.pop("role", None) or rest.pop("from", "")).strip().casefold()
    if (role := ROLES.get(named, named)) not in KNOWN_ROLES:
        raise InputError(f"{where}: a message has the role {named!r}. Use system, user, assistant or tool.")
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), where) for part in content)
    return {"role": role, "content": _text(content, where), **rest}


def _text(value: Any, where: str) -> str:
    if value is None or value != value:  # pandas writes NaN for what is missing
        return ""
    if not isinstance(value, str | int | float):
        raise InputError(f"{where}: expected text, not {str(value)[:60]}.")
    return str(value)
