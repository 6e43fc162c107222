"""Tool calls and the descriptions of tools, from their published forms to the one that transformers documents."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from plugformer.registry.errors import InputError

ARGUMENTS = ("arguments", "parameters", "args", "input")
"""The names under which a call holds its arguments."""
TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def as_calls(value: Any) -> list[dict[str, Any]]:
    """One call or several, as objects or as JSON text, each as {"type", "function": {"name", "arguments"}}."""
    if isinstance(value, str) and not TAGGED_CALL.sub("", value).strip():
        value = TAGGED_CALL.findall(value)
    return [_call(call) for call in _objects(value, "a tool call")]


def as_tools(value: Any) -> list[dict[str, Any]]:
    """The tools that a conversation may call. A bare function becomes {"type": "function", "function": ...}."""
    return [_tool(tool) for tool in _objects(value, "a tool")]


def tool_names(tools: Iterable[dict[str, Any]]) -> list[str]:
    return [tool["function"]["name"] for tool in tools if "function" in tool]


def are_described_in(text: str, tools: Sequence[dict[str, Any]]) -> bool:
    """Whether a system text holds the tools' descriptions already, as in Hermes' and Glaive's data."""
    described = re.findall(r"""["']name["']:\s*["']([^"']+)["']""", text)
    return bool(names := tool_names(tools)) and set(names) <= set(described)


def calls_in(reply: Any, tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The calls, if a row's whole reply is a JSON list of calls to its tools, as in xLAM's data."""
    try:
        calls = as_calls(reply) if tools and str(reply).lstrip().startswith("[") else []
    except InputError:
        return []
    return calls if set(tool_names(calls)) <= set(tool_names(tools)) else []


def from_json(value: Any, what: str) -> Any:
    """The value that JSON text stands for, however often it was encoded. Blank text and NaN stand for None."""
    while isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise InputError(f"{what} is text that is not JSON: {value[:60]!r}. Write it with json.dumps.") from None
    return value if value == value else None  # pandas writes NaN for what is missing


def to_json(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise InputError(
            f"{what} is not JSON ({error}). Arrow may have converted it, as it does a date. Store it as JSON text."
        ) from None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = from_json(value, what) or []
    items = [from_json(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"expected {what} as an object with a name, not {str(value)[:60]}.")
    to_json(items, what)
    return items


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = from_json(call.get("function"), "a tool call") or call
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise InputError(f"a tool call has no name: {str(call)[:60]}")
    given = [key for key in ARGUMENTS if function.get(key) is not None]
    if not given and (others := function.keys() - {"name", "id", "type", "index", *ARGUMENTS}):
        raise InputError(f"the call of {name} has {', '.join(sorted(others))}. Put its arguments under `arguments`.")
    arguments = from_json(function[given[0]], f"the input to {name}") if given else None
    if not isinstance(arguments, dict | None):
        raise InputError(f"the arguments of {name} must be an object with their names, not {str(arguments)[:60]}.")
    its_id = {"id": str(call["id"])} if call.get("id") not in (None, "") else {}
    return {**its_id, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type", "function") != "function" and "name" not in tool:  # a built-in one, such as code_interpreter
        return tool
    function = from_json(tool.get("function"), "a tool") or {key: item for key, item in tool.items() if key != "type"}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool has no name: {str(tool)[:60]}")
    schemas = ("parameters", "input_schema")  # the second is Anthropic's name
    described = {("parameters" if key in schemas else key): item for key, item in function.items()}
    if "parameters" in described:
        described["parameters"] = from_json(described["parameters"], f"the schema of {function['name']}")
    return {"type": "function", "function": described}
