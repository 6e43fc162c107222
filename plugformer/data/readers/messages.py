"""The turns of a conversation, from OpenAI's form, ShareGPT's or content in parts, to the shape of `Message`."""

from collections.abc import Sequence
from typing import Any

from plugformer.data.readers.tool_calls import as_calls, as_tools, to_json
from plugformer.registry.contracts.tokenizer import REASONING_NAMES, THINK_END, Message
from plugformer.registry.errors import InputError

ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "chatgpt"), "assistant"),
    **dict.fromkeys(("function", "ipython", "observation", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
}
"""Other names for roles."""
CALLING_ROLES = ("function_call", "tool_call")
"""ShareGPT's roles for a turn of the assistant's whose text is a call, in JSON."""
FUNCTIONS = "functions."
"""What Harmony puts before a tool's name, as the recipient of a call and as the role of its result."""
CONTENT_NAMES = ("content", "value", "text", "parts")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("reasoning", "thinking", "reasoning_text")
CALL_PARTS = ("tool_call", "tool_use", "function_call")
LEARN_MARKS = (
    "weight",
    "loss_weight",
    "loss_scale",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
)
"""Keys that leave a reply out of the loss if they are 0 or false. `masked` does if it is true."""
MARK_VALUES = {**dict.fromkeys(("1", "1.0", "true"), True), **dict.fromkeys(("0", "0.0", "false"), False)}
REASONING_LISTS = ("reasoning_details", "thinking_blocks")
"""OpenRouter's and LiteLLM's keys for reasoning in parts."""
MEDIA = ("audio", "image", "images")


def as_turns(turns: Sequence[dict[str, Any]]) -> list[Message]:
    """Keys that mean nothing here, such as `name`, are kept for the template."""
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        try:
            _append(messages, _present(turn))
        except InputError as error:
            raise InputError(f"in message {number}, {error}") from None
    return messages


def as_text(value: Any) -> str:
    if value is None or value != value:  # pandas writes NaN for what is missing
        return ""
    if not isinstance(value, str | int | float):
        raise InputError(f"expected text, not {str(value)[:60]}.")
    return str(value)


def text_of(content: Any) -> str:
    """Text that is given as it is, or in parts."""
    return _joined(_parts(content))


def _present(record: dict[str, Any]) -> dict[str, Any]:
    return {key.casefold(): value for key, value in record.items() if value is not None and value == value}


def _append(messages: list[Message], rest: dict[str, Any]) -> None:
    """Adds one turn, taking what it understands out of `rest`."""
    named = str(rest.pop("role", None) or rest.pop("from", "")).strip().casefold().replace("-", "_")
    role = "assistant" if named in CALLING_ROLES else ROLES.get(named, named)
    given = [rest.pop(name) for name in CONTENT_NAMES if name in rest]
    content = next((each for each in given if each != ""), "")
    if media := [key for key in MEDIA if rest.get(key)]:
        raise InputError(f"it has {media[0]}, and only text can be learnt. Remove that, or the row.")
    if tools := as_tools(rest.pop("tools", None)):
        rest["tools"] = tools
    if not isinstance(rest.get("chat_template_kwargs", {}), dict):
        raise InputError('chat_template_kwargs must be an object, such as {"enable_thinking": false}.')
    if named.startswith(FUNCTIONS):
        role = "tool"
    if role != "assistant":
        _append_prompt(messages, role, content, rest)
        return
    is_call = named in CALLING_ROLES or rest.get("recipient", "all") not in ("all", "user", "")
    reply = _reply(_parts_of_call(content, rest) if is_call else _parts_by_channel(content, rest), rest)
    if messages and _continues(messages[-1], reply, is_call):
        messages[-1] = _merged(messages[-1], reply)
    else:
        messages.append(reply)


def _continues(last: Message, reply: Message, is_call: bool) -> bool:
    """ShareGPT and Harmony write one reply in several turns: its reasoning, its text and each of its calls."""
    if last["role"] != "assistant" or _is_learnt(last) != _is_learnt(reply):
        return False
    only_reasons = "reasoning_content" in last and not (last["content"] or "tool_calls" in last)
    return only_reasons or (is_call and not reply["content"] and "reasoning_content" not in reply)


def _merged(last: Message, reply: Message) -> Message:
    joined = {
        "reasoning_content": "\n".join(
            turn["reasoning_content"] for turn in (last, reply) if "reasoning_content" in turn
        ),
        "content": last["content"] + reply["content"],
        "tool_calls": [*last.get("tool_calls", ()), *reply.get("tool_calls", ())],
    }
    return reply | last | {key: value for key, value in joined.items() if value}


def _parts_of_call(content: Any, rest: dict[str, Any]) -> list[dict[str, Any]]:
    """Harmony names the tool as the turn's recipient. ShareGPT's turn holds the whole call, perhaps after a thought."""
    rest.pop("channel", None)
    if recipient := rest.pop("recipient", None):
        name = str(recipient).removeprefix(FUNCTIONS)
        return [
            {"type": "tool_call", "name": name, "arguments": content if isinstance(content, dict) else text_of(content)}
        ]
    has_thought = isinstance(content, str) and not content.lstrip().startswith(("{", "[", "<tool_call>"))
    thought, end, calls = content.rpartition(THINK_END) if has_thought else ("", "", content)
    return [{"text": thought + end}, {"type": "tool_call", "value": calls}]


def _parts_by_channel(content: Any, rest: dict[str, Any]) -> list[dict[str, Any]]:
    is_reasoning = rest.pop("channel", None) == "analysis"
    return [{"type": "reasoning", "text": content}] if is_reasoning else _parts(content)


def _append_prompt(messages: list[Message], role: str, content: Any, rest: dict[str, Any]) -> None:
    """A turn that is not the assistant's. Anthropic's form has tools' results among the parts of a user's turn."""
    if as_calls(rest.pop("tool_calls", None)):
        raise InputError(f"it has tool_calls and the role {role}. Only the assistant makes calls.")
    rest.pop("reasoning_content", None)
    if role == "tool":
        messages.append(_tool_turn(content) | rest)
        return
    parts = _parts(content)
    results = [part for part in parts if part.get("type") == "tool_result"]
    for result in results:
        answers = {"tool_call_id": result["tool_use_id"]} if "tool_use_id" in result else {}
        messages.append(_tool_turn(result.get("content")) | answers)
    if (others := [part for part in parts if part not in results]) or not results:
        messages.append({"role": role, "content": _joined(others), **rest})


def _tool_turn(content: Any) -> Message:
    """What a tool returned may be data, which is kept as JSON text."""
    is_text = isinstance(content, list) and content and all(_is_text_part(part) for part in content)
    if is_text or not isinstance(content, dict | list | bool):
        return {"role": "tool", "content": text_of(content)}
    return {"role": "tool", "content": to_json(content, "a tool's result"), "is_data": True}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in TEXT_PARTS


def _reply(parts: list[dict[str, Any]], rest: dict[str, Any]) -> Message:
    texts, thoughts, calls, marks = [], [], [], set()
    for part in parts:
        marks.add(_is_learnt(part))
        if part.get("type") in REASONING_PARTS or part.get("thought") is True:  # the second is Gemini's
            thoughts.append(text_of(_body(part)))
        elif part.get("type") in CALL_PARTS:
            calls += as_calls(part if part.keys() & {"name", "function"} else _body(part))
        else:
            texts.append(part)
    if len(marks) > 1 or rest.get("train_detail") or rest.get("train_details"):
        raise InputError("only part of it is marked to be learnt. Mark the whole message, or split it in two.")
    if (not _is_learnt(rest) or False in marks) and rest.get("weight") != 0:
        rest["weight"] = 0
    elif rest.get("weight") == "":  # an empty cell marks nothing
        del rest["weight"]
    fields = [as_text(rest.pop(name, None)) for name in REASONING_NAMES]  # often one text under several names
    reasoning = "\n".join(dict.fromkeys(filter(str.strip, [*fields, "".join(thoughts)])))
    listed = [part for name in REASONING_LISTS for part in _parts(rest.pop(name, []))]
    reasoning = reasoning or "".join(
        as_text(part.get(key)) for part in listed for key in ("text", "summary", "thinking")
    )
    calls += as_calls(rest.pop("tool_calls", None)) or as_calls(rest.get("function_call"))
    rest.pop("function_call", None)
    found = {"reasoning_content": reasoning, "tool_calls": calls}
    content = _joined(texts) + as_text(rest.pop("refusal", None))
    return {"role": "assistant", "content": content, **{key: value for key, value in found.items() if value}, **rest}


def _is_learnt(record: dict[str, Any]) -> bool:
    """Any one mark leaves a message or a part out."""
    marks = {name: mark for name in (*LEARN_MARKS, "masked") if (mark := str(record.get(name, "")).strip().casefold())}
    for name, mark in marks.items():
        if mark not in MARK_VALUES:
            raise InputError(f"its {name} is {mark[:20]}, but a reply is learnt in full or not at all. Use 0 or 1.")
    return all(MARK_VALUES[mark] != (name == "masked") for name, mark in marks.items())


def _parts(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return [_present(part) if isinstance(part, dict) else {"text": part} for part in content]
    return [_present(content) if _is_text_part(content) else {"text": content}]


def _body(part: dict[str, Any]) -> Any:
    """What a part holds. That is under its type's name, as in {"type": "thinking", "thinking": ...}, or a usual one."""
    names = (str(part.get("type")), *CONTENT_NAMES)
    if not part.keys() & {*names} and (others := part.keys() - {"type"}):
        raise InputError(f"a part of its content has {', '.join(sorted(others))}. Put its text under `text`.")
    return next((part[name] for name in names if part.get(name, "") != ""), "")


def _joined(parts: list[dict[str, Any]]) -> str:
    for part in parts:
        if (kind := part.get("type", "text")) not in TEXT_PARTS:
            raise InputError(f"a part of its content has the type {kind!r}, which is not text. Remove it, or the row.")
    return "".join(as_text(_body(part)) for part in parts)
