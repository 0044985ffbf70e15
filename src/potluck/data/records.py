"""The kinds of record (a text, a prompt with its completion, a chat), and how messages are read."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from potluck.data.containers.json_text import parse_json

MAX_MESSAGES = 2_000

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_OTHER_ROLES = {  # ShareGPT's, and a few more
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call"), "assistant"),
}


class NothingToTrain(ValueError):
    """A record is sound, but has no question or no answer."""


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


@dataclass(frozen=True)
class WeightedChat(Chat):
    """A chat in which the replies at these indices are only context, and are not trained on."""

    untrained: tuple[int, ...] = ()


def weighted(chat: Chat) -> Chat:
    """The chat, without training on the replies that say `"weight": 0`."""
    untrained = []
    for index, message in enumerate(chat.messages):
        weight = _fold_keys(message, ("weight",)).get("weight", 1) if message["role"] == "assistant" else 1
        if weight not in (0, 1, "0", "1"):
            raise ValueError(
                f'in message {index + 1}, "weight" must be 0 or 1, not {json.dumps(weight)[:40]}.'
            )
        untrained += [index] * (weight in (0, "0"))
    return WeightedChat(chat.messages, chat.tools, tuple(untrained)) if untrained else chat


def with_arguments_parsed(chat: Chat) -> Chat:
    """OpenAI writes a call's arguments as a string of JSON. Chat templates expect the object."""
    return _with_arguments(chat, str, parse_json)


def with_arguments_as_text(chat: Chat) -> Chat:
    """For the few templates that expect the string."""
    return _with_arguments(chat, dict, lambda arguments: json.dumps(arguments, ensure_ascii=False))


def _with_arguments(chat: Chat, kind: type, change: Any) -> Chat:
    def changed(call: Any) -> Any:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), kind):
            with suppress(ValueError):  # A model may have been recorded making a broken call.
                return call | {"function": function | {"arguments": change(function["arguments"])}}
        return call

    messages = [
        message | {"tool_calls": list(map(changed, calls))}
        if isinstance(calls := message.get("tool_calls"), list)
        else message
        for message in chat.messages
    ]
    return replace(chat, messages=messages)


def as_list(value: Any, key: str) -> list[Any]:
    """A list, which a table's cell may hold as JSON, or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = parse_json(value)
        except ValueError as error:
            try:  # pandas writes a list into a CSV file so.
                value = parse_json(json.dumps(ast.literal_eval(value.strip())))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                raise ValueError(f'"{key}" is {error}') from None
    if not isinstance(value, list):
        raise ValueError(f'"{key}" must be a list, not {kind_of(value)}.')
    return value


def as_string(value: Any, key: str) -> str:
    if value is None:
        raise ValueError(f'"{key}" is missing or null. Give it a string.')
    if not isinstance(value, str):
        raise ValueError(f'"{key}" must be a string, not {kind_of(value)}.')
    return value


def parse_messages(value: Any, key: str) -> list[dict[str, Any]]:
    """OpenAI's messages or ShareGPT's, as chat templates take them."""
    messages = as_list(value, key)
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"more than the limit of {MAX_MESSAGES:,} messages. Divide the chat.")
    parsed = []
    for number, message in enumerate(messages, start=1):
        try:
            parsed.append(_message(message))
        except ValueError as error:
            raise ValueError(f"in message {number}, {error}") from None
    return parsed


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise ValueError(f'expected an object with "role" and "content", found {kind_of(message)}.')
    fields = _fold_keys(message, ("role", "content", "tool_calls"))
    if "role" not in fields:
        shared = _fold_keys(fields, ("from", "value"))
        fields = {{"from": "role", "value": "content"}.get(key, key): item for key, item in shared.items()}
    named = as_string(fields.get("role"), "role").strip().lower()
    role = _OTHER_ROLES.get(named, named)
    if role not in _ROLES:
        raise ValueError(f"the role {role[:40]!r} is none of {', '.join(_ROLES)}, human, gpt.")
    if named == "function_call":
        fields["function_call"] = parse_json(as_string(fields.pop("content", None), "value"))
    if (
        "content" not in fields
        and "tool_calls" not in fields
        and (calls := fields.pop("function_call", None))
    ):
        calls = calls if isinstance(calls, list) else [calls]
        fields["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if fields.get("tool_calls"):
        fields.setdefault("content", "")
    if isinstance(parts := fields.get("content"), list):
        fields["content"] = "".join(map(_text_of_part, parts))
    return fields | {"role": role, "content": as_string(fields.get("content"), "content")}


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    fields = _fold_keys(part, ("text",)) if isinstance(part, dict) else {}
    if "text" not in fields:
        found = f"a part of type {str(fields['type'])[:40]!r}" if "type" in fields else kind_of(part)
        raise ValueError(f'"content" has {found}. Only {{"type": "text", "text": "..."}} can be trained on.')
    return as_string(fields["text"], "text")


def _fold_keys(value: dict[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    """With the `known` keys in lower case, and without nulls, which exports write for absent columns."""
    present = {key: item for key, item in value.items() if item is not None}
    keys = [folded if (folded := key.strip().lower()) in known else key for key in present]
    if repeated := next((key for key in known if keys.count(key) > 1), None):
        raise ValueError(f'"{repeated}" appears twice. Keep one.')
    return dict(zip(keys, present.values(), strict=True))


def kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}
    return kinds.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)
