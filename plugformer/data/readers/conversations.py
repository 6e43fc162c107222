"""Chat and instruction data as lists of messages: the OpenAI, ShareGPT, Alpaca and prompt/completion formats."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from plugformer.data.readers.messages import as_text, as_turns, text_of
from plugformer.data.readers.padding import shows_padding, unpadded
from plugformer.data.readers.tool_calls import are_described_in, as_tools, calls_in, from_json
from plugformer.registry.contracts.tokenizer import Message
from plugformer.registry.errors import InputError

MESSAGES = ("messages",)
"""The fields that a task asks for to get conversations."""
NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "query"),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "reply": ("completion", "output", "response", "answer", "answers"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
TEMPLATE_INPUTS = ("tools", "chat_template_kwargs")
LABEL = re.compile(r"[A-Za-z_-]+")
"""One bare word, such as "on" or "deductive", says something about a reply's reasoning and is not that reasoning."""
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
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
    used = _keys_of_fields(row)
    # Where a row has both, the prompt only repeats the instruction in some model's template, so it is not read.
    question = "instruction" if "instruction" in used else "prompt"
    asking = [field for field in (question, "input") if field in used]
    if "messages" in used and (row[used["messages"]] not in (None, "") or "reply" not in used):
        fields = ["messages"]
    elif "reply" in used and asking:
        fields = ["history", *asking, "reasoning", "reply"]
    else:
        raise InputError(
            f"{where} has {', '.join(map(repr, row))}, and a conversation is made of: {FORMS}. If they have other "
            "names here, give those in data.columns=[...]."
        )
    read = {field: used[field] for field in ("system", *fields, *TEMPLATE_INPUTS) if field in used}
    read = {field: key for field, key in read.items() if _holds(field, key, row[key])}
    try:
        values = {field: row[key] for field, key in read.items()}
        messages = _conversation(unpadded(values, shows_padding([*values.values()])))
        _refuse_media(row, messages)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except RecursionError:
        raise InputError(f"{where} is nested too deeply.") from None
    summary = f"conversations from {', '.join(read.values())}."
    if unread := [str(key) for key in row if key and key not in read.values()]:
        summary += f" Not read: {', '.join(unread[:8])}."
    return None if not messages or any(map(_is_empty, messages[-2:])) else messages, summary


def template_inputs(row: Any) -> dict[str, Any]:
    """A row's tools and the like, which go with its conversation whichever columns hold that."""
    used = _keys_of_fields(row) if isinstance(row, dict) else {}
    return {field: row[used[field]] for field in TEMPLATE_INPUTS if field in used}


def _keys_of_fields(row: dict[str, Any]) -> dict[str, str]:
    keys = {str(key).strip().casefold(): key for key in row}
    used = {}
    for field, names in NAMES.items():
        if candidates := [keys[name] for name in names if name in keys]:
            used[field] = next((key for key in candidates if row[key] is not None), candidates[0])
    return used


def _holds(field: str, key: str, value: Any) -> bool:
    """False for a column that only has the field's name, such as a patient's `history` or the `reasoning` "high"."""
    if field == "reasoning" and key != "reasoning_content":
        return isinstance(value, str) and not LABEL.fullmatch(value.strip())
    is_prose = isinstance(value, str) and value.strip() and not value.lstrip().startswith(("[", "{", '"'))
    return not (is_prose and field in ("history", "tools"))


def _refuse_media(row: dict[str, Any], messages: list[Message]) -> None:
    for kind in ("image", "audio", "video"):
        if (row.get(kind) or row.get(f"{kind}s")) and any(f"<{kind}>" in message["content"] for message in messages):
            raise InputError(f"its text refers to an <{kind}>, and only text can be learnt. Remove the row.")


def _is_empty(message: Message) -> bool:
    has_calls = message.get("tool_calls") or message.get("function_calls")
    return not (message["content"].strip() or has_calls or message["role"] == "tool")


def _conversation(values: dict[str, Any]) -> list[Message]:
    with _advising_on_column("tools"):
        tools = as_tools(values.get("tools"))
    messages = _prompt_and_reply(values, tools) if "reply" in values else _turns(values.get("messages"))
    if not messages:
        return []
    if messages[0]["role"] != "system" and (system := text_of(values.get("system"))).strip():
        messages.insert(0, {"role": "system", "content": system})
    in_turns = [tool for message in messages for tool in message.pop("tools", ())]
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    if (tools := tools or in_turns) and not are_described_in(system, tools):
        messages[0]["tools"] = tools
    if settings := from_json(values.get("chat_template_kwargs"), "chat_template_kwargs"):
        if not isinstance(settings, dict):
            raise InputError('chat_template_kwargs must be an object, such as {"enable_thinking": false}.')
        messages[0]["chat_template_kwargs"] = settings
    return messages


def _prompt_and_reply(values: dict[str, Any], tools: list[dict[str, Any]]) -> list[Message]:
    """A prompt and its reply as messages. Either may be a list of messages; the prompt's are not trained on."""
    prompts = [values[field] for field in ("instruction", "prompt", "input") if field in values]
    prompt, reply = _parse_if_messages(prompts[0] if prompts else None), _parse_if_messages(values["reply"])
    with _advising_on_column("history"):
        earlier = _history(values.get("history"))
    continues = not earlier and "instruction" not in values
    if isinstance(prompt, list):
        asked = [turn | {"weight": 0} for turn in _turns(prompt)]
        continues = False
    else:
        given = [as_text(each) for each in prompts]
        texts = list(filter(str.strip, given)) if as_text(prompt).strip() else []  # an input asks nothing by itself
        asked, continues = [{"role": "user", "content": "\n\n".join(texts)}], continues and len(texts) == 1
    if calls := calls_in(reply, tools):
        reply = [{"role": "assistant", "tool_calls": calls}]
    elif not isinstance(reply, list):
        reply = [{"role": "assistant", "content": as_text(reply)} | ({CONTINUES: True} if continues else {})]
    if as_text(values.get("reasoning")).strip():  # a turn that only reasons becomes one with the next
        reply = [{"role": "assistant", "reasoning_content": values["reasoning"]}, *reply]
    return [*earlier, *asked, *_turns(reply)]


@contextmanager
def _advising_on_column(field: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        advice = f"If the column {' or '.join(NAMES[field])} holds something else, rename it."
        raise InputError(f"{str(error).rstrip('.')}. {advice}") from None


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges, as pairs of a prompt and its reply."""
    pairs = from_json(value, "the history") or []
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        roles = ("user", "assistant")
        pairs = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return _turns(pairs)


def _parse_if_messages(value: Any) -> Any:
    """The messages, if `value` is a JSON list of them as a CSV cell would hold it; otherwise `value` itself."""
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)"', value):
        with suppress(ValueError, RecursionError):
            if all(isinstance(turn, dict) and "role" in turn for turn in json.loads(value)):
                return json.loads(value)
    return value


def _turns(value: Any) -> list[Message]:
    turns = from_json(value, "the conversation") or []  # a cell of a table holds it as text
    if isinstance(turns, dict) and all(isinstance(column, list) for column in turns.values()):
        with suppress(ValueError):  # the datasets library stores a `Sequence` of dicts as a list for each key
            turns = [dict(zip(turns, turn, strict=True)) for turn in zip(*turns.values(), strict=True)]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(f"expected a list of messages, each with a role and content, not {str(turns)[:60]}.")
    messages = as_turns(turns)
    if unknown := [message["role"] for message in messages if message["role"] not in KNOWN_ROLES]:
        raise InputError(f"a message has the role {unknown[0]!r}. Use system, user, assistant or tool.")
    return messages
