"""Reading tool calls back from a reply, in whichever way the model's chat template writes them.

The way is learned by having the template write a call whose parts we know.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from potluck.data.records import Chat

Schemas = Mapping[str, Mapping[str, Any]]  # Of each tool's arguments.
_ARGUMENTS = {"probe_text": "probe_value", "probe_times": 75319}
_PAIRS = re.compile("(.*)probe_text(.+)probe_value(.+)probe_times(?:\\2)75319(.*)", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """After `opener` comes one of three forms.

    | a JSON object with the name | `{"name": "f", "arguments": {"x": 1}}` | `key` is "arguments"          |
    | the name, then JSON         | `f[ARGS]{"x": 1}`                      | `after_name` is "[ARGS]"      |
    | the name, then pairs        | `f><parameter=x>1</parameter>`         | `around_value` has two texts  |
    """

    opener: str = ""
    key: str | None = "arguments"
    after_name: str = ""
    around_value: tuple[str, str] | None = None

    @property
    def marker(self) -> str:
        """The text by which a call is known to begin."""
        return (self.opener.split() or ["{"])[0]

    def calls(self, text: str, schemas: Schemas) -> list[Call]:
        if self.key:
            objects = (each for each in _objects(text) if isinstance(each.get("name"), str))
            found = [Call(each["name"], each.get(self.key, each.get("arguments", {}))) for each in objects]
            return [call for call in found if call.name in schemas and isinstance(call.arguments, dict)]
        names = "|".join(map(re.escape, sorted(schemas, key=len, reverse=True)))
        if self.around_value:
            parts = re.split(rf"{_loosely(self.opener)}({names})(?![\w.:-])", text)
            return [
                self._pairs(name, rest, schemas[name])
                for name, rest in zip(parts[1::2], parts[2::2], strict=True)
            ]
        starts = re.finditer(rf"({names}){_loosely(self.after_name)}(?=\{{)", text)
        values = ((start[1], _json_at(text, start.end())[0]) for start in starts)
        return [Call(name, value) for name, value in values if value is not None]

    def _pairs(self, name: str, text: str, schema: Mapping[str, Any]) -> Call:
        assert self.around_value
        (before, after), arguments = map(re.escape, self.around_value), {}
        properties = schema.get("properties")
        for key, value in re.findall(rf"([\w.-]+){before}(.*?){after}", text, re.DOTALL):
            arguments[key], own = value, properties.get(key) if isinstance(properties, dict) else None
            if not (isinstance(own, dict) and own.get("type") == "string"):
                with suppress(ValueError, RecursionError):
                    arguments[key] = json.loads(value.lower() if value in ("True", "False") else value)
        return Call(name, arguments)


def learn_format(render: Callable[[Chat], str]) -> CallFormat | None:
    """None if the template does not show tools to the model, or writes calls in no form that we read."""
    properties = {"probe_text": {"type": "string"}, "probe_times": {"type": "integer"}}
    properties = {key: each | {"description": "Any."} for key, each in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    tools = [
        {
            "type": "function",
            "function": {"name": "probe_name", "description": "Any.", "parameters": parameters},
        }
    ]
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "probe_name", "arguments": _ARGUMENTS},
    }
    try:
        plain, calling = (
            render(Chat([{"role": "user", "content": "Hi"}, {"role": "assistant", **reply}], tools))
            for reply in ({"content": "Hello"}, {"content": "", "tool_calls": [call]})
        )
    except ValueError:
        return None
    text = calling[len(_common_start(plain, calling)) :]
    opener, named, rest = text.partition("probe_name")
    if not named or "probe_name" not in plain:
        return None
    if "{" in opener and (whole := _json_at(text, start := opener.rindex("{"))[0]):
        keys = [key for key, value in whole.items() if value == _ARGUMENTS]
        return CallFormat(text[:start], keys[0]) if keys and whole.get("name") == "probe_name" else None
    if not opener.strip():
        return None
    if "{" in rest and _json_at(rest, rest.index("{"))[0] == _ARGUMENTS:
        return CallFormat(opener, None, rest.partition("{")[0])
    if (pairs := _PAIRS.fullmatch(rest)) and (after := _common_start(pairs[3], pairs[4]).rstrip("<\n")):
        return CallFormat(opener, None, around_value=(pairs[2], after))
    return None


class CallReader:
    """Lets a reply's text through until a call begins. What follows is read once the reply has ended."""

    def __init__(self, form: CallFormat, schemas: Schemas, begun: bool) -> None:
        self._form, self._schemas, self._begun = form, schemas, begun
        self._held = ""

    def feed(self, text: str) -> str:
        self._held = text = self._held + text
        if self._begun:
            return ""
        marker = self._form.marker
        self._begun = marker in text
        starts = (i for i in range(len(text)) if marker.startswith(text[i : i + len(marker)]))
        shown = text[: next(starts, None)].rstrip()
        self._held = text[len(shown) :]
        return shown

    def finish(self) -> tuple[str, list[Call]]:
        """What only began like a call is text after all."""
        calls = self._form.calls(self._held, self._schemas) if self._begun else []
        return "" if calls else self._held, calls


def _common_start(a: str, b: str) -> str:
    return a[: next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))]


def _loosely(text: str) -> str:
    """A pattern for the text, whatever its white space."""
    return r"\s*".join([*map(re.escape, text.split()), ""]) or r"\s*"


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins there and its end, or None and the next place."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start + 1


def _objects(text: str) -> Iterator[dict[str, Any]]:
    end = 0
    while (start := text.find("{", end)) >= 0:
        value, end = _json_at(text, start)
        if value is not None:
            yield value
