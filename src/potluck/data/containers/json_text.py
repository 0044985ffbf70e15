"""JSON as a value on each line, as an array, or as indented objects, read one record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from potluck.data.columns import KNOWN, fold
from potluck.data.files import MAX_LINE, read_lines, read_text
from potluck.errors import Error

MAX_DEPTH = 100

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten the record."
_ONCE = (*KNOWN, "role", "content")
_SPACE = re.compile(r"[\s\ufeff]*")


def read_json_lines(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    for number, line in read_lines(path, encoding):
        line = line.removeprefix("\ufeff")  # Files joined by `cat` each keep a byte-order mark.
        if not line.strip():
            continue
        try:
            value = parse_json(line)
        except ValueError as error:
            remedy = " Each line must be one whole JSON object." * str(error).startswith("not JSON")
            raise Error(f"{path}, line {number}: {error}{remedy}") from None
        yield f"line {number}", value


def read_json(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """The items of an array, or objects that follow one another, however they are spread over lines."""
    text, count = _Text(read_text(path, encoding)), 0
    try:
        while text.peek():
            in_array = text.take("[")
            while not (in_array and text.take("]")):
                text.peek()
                line, value = text.line, text.value()
                for item in [value] if in_array else unwrapped(value):
                    count += 1
                    yield f"line {line}, record {count}", item
                if not in_array:
                    text.take(",")
                    break
                if not text.take(",") and text.peek() != "]":
                    raise ValueError('not JSON (expected "," or "]"). Is the file whole?')
    except ValueError as error:
        raise Error(f"{path}, line {text.line}: {error}") from None


def unwrapped(value: Any) -> list[Any]:
    """The records in {"data": [...]} and the like, or else the value alone."""
    if isinstance(value, dict) and not any(fold(key) in KNOWN for key in value):
        lists = [each for each in value.values() if isinstance(each, list) and each]
        if len(lists) == 1 and isinstance(first := lists[0][0], dict) and not {"role", "from"} & set(first):
            return lists[0]
    return [value]


def parse_json(text: str) -> Any:
    """One value, or a ValueError that says what is wrong with it."""
    try:
        return _checked(_DECODER.decode(text), text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}).") from None


class _Text:
    """A place in a stream of text. It holds no more of the stream than one value needs."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._text, self._at, self.line = blocks, "", 0, 1

    def peek(self) -> str:
        """Pass over white space, and give the next character, if there is one."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise ValueError(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut_off and len(self._text) - self._at > MAX_LINE:
                    raise ValueError(
                        f"a value is longer than the limit of {MAX_LINE:,} characters. Save the records as "
                        "an array with nothing around it, or as JSON Lines."
                    ) from None
                if cut_off and self._read_more():
                    continue
                self._move(error.pos)
                raise ValueError(f"not JSON ({error.msg.removesuffix(' at')}). Mend it there.") from None
            _checked(value, self._text[self._at : end])
            self._move(end)
            return value

    def _move(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        if block := next(filter(None, self._blocks), ""):
            self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)


def _checked(value: Any, text: str) -> Any:
    if text.count("[") + text.count("{") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if "\\ud" in text or "\\uD" in text:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise ValueError(f"{half} is half of a surrogate pair. Complete it or remove it.") from None
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):  # Of a repeated key, json would silently keep the last value.
        keys = [key for key, _ in pairs]
        if repeated := next((key for key in _ONCE if keys.count(key) > 1), None):
            raise ValueError(f'"{repeated}" appears twice. Keep one.')
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)
