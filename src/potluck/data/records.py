"""What one line of JSON Lines may hold: a text, a prompt with its completion, or a chat."""

import json
from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 100
MAX_MESSAGES = 2_000

KEYS = ("text", "prompt", "completion", "messages")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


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


def parse_record(line: str) -> Document | Completion | Chat:
    """One line's record. A ValueError says what is wrong with it.

    >>> parse_record('{"Prompt": "2 + 2 =", "completion": " 4", "id": 7}')
    Completion(prompt='2 + 2 =', completion=' 4')
    """
    value = _parse_json(line)
    if not isinstance(value, dict):
        hint = " Turn a JSON array into lines with: jq -c '.[]'" if isinstance(value, list) else ""
        raise ValueError(f'expected an object such as {{"text": "..."}}, found {_kind(value)}.{hint}')
    fields = _fold_keys(value, (*KEYS, "tools"))
    if "messages" in fields:
        return _chat(fields["messages"], fields.get("tools"))
    if "completion" in fields or ("prompt" in fields and "text" not in fields):
        return Completion(_string(fields, "prompt"), _string(fields, "completion"))
    if "text" in fields:
        return Document(_string(fields, "text"))
    found = ", ".join(f"{json.dumps(key[:40])}{' (null)' * (value[key] is None)}" for key in list(value)[:10])
    raise ValueError(
        f'expected "text", "prompt" and "completion", or "messages"; found {found or "no keys"}.'
    )


def _parse_json(line: str) -> Any:
    too_deep = ValueError(f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten the record.")
    try:
        value = json.loads(line, strict=False, object_pairs_hook=_object)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        hint = " Turn other JSON into lines with: jq -c '.[]' (an array) or jq -c ." * (line.strip() in "[{")
        raise ValueError(
            f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            f"Each line must be one whole JSON object.{hint}"
        ) from None
    if line.count("[") + line.count("{") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
        raise too_deep
    if "\\ud" in line or "\\uD" in line:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise ValueError(f"{half} is half of a surrogate pair. Complete it or remove it.") from None
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):  # Of a repeated key, json would silently keep the last value.
        _refuse_repeats([key for key, _ in pairs], (*KEYS, "role", "content"))
    return value


def _refuse_repeats(keys: list[str], known: tuple[str, ...]) -> None:
    for key in known:
        if keys.count(key) > 1:
            raise ValueError(f'"{key}" appears twice. Keep one.')


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _fold_keys(value: dict[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    """With the `known` keys in lower case, and without nulls, which exports write for absent columns."""
    present = {key: item for key, item in value.items() if item is not None}
    keys = [folded if (folded := key.strip().lower()) in known else key for key in present]
    _refuse_repeats(keys, known)
    return dict(zip(keys, present.values(), strict=True))


def _string(fields: dict[str, Any], key: str) -> str:
    if key not in fields:
        raise ValueError(f'"{key}" is missing or null. Give it a string.')
    if not isinstance(fields[key], str):
        raise ValueError(f'"{key}" must be a string, not {_kind(fields[key])}.')
    return fields[key]


def _chat(messages: Any, tools: Any) -> Chat:
    if not isinstance(messages, list):
        raise ValueError(f'"messages" must be a list, not {_kind(messages)}.')
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"more than the limit of {MAX_MESSAGES:,} messages. Divide the chat.")
    if not isinstance(tools, list | None):
        raise ValueError(f'"tools" must be a list, not {_kind(tools)}.')
    parsed = []
    for number, message in enumerate(messages, start=1):
        try:
            parsed.append(_message(message))
        except ValueError as error:
            raise ValueError(f"in message {number}, {error}") from None
    if not any(message["role"] == "assistant" for message in parsed[1:]):
        raise ValueError('no "assistant" message answers another, so the chat has nothing to train on.')
    return Chat(parsed, tools)


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise ValueError(f'expected an object with "role" and "content", found {_kind(message)}.')
    fields = _fold_keys(message, ("role", "content", "tool_calls"))
    role = _string(fields, "role").strip().lower()
    if role not in _ROLES:
        raise ValueError(f"the role {role[:40]!r} is none of {', '.join(_ROLES)}.")
    if fields.get("tool_calls"):
        fields.setdefault("content", "")
    if isinstance(parts := fields.get("content"), list):
        if not all(isinstance(part, dict) for part in parts):
            raise ValueError('"content" must be a string, or a list of {"type": "text", "text": "..."}.')
        fields["content"] = "".join(_string(_fold_keys(part, ("text",)), "text") for part in parts)
    return fields | {"role": role, "content": _string(fields, "content")}


def _kind(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}
    return kinds.get(type(value), "a number")
