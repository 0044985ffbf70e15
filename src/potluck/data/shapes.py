"""From an object or a table's row, in any of the shapes that people keep data in, to a record."""

from typing import Any

from potluck.data.columns import Columns, find_parts, fold, no_shape, quoted
from potluck.data.records import (
    Chat,
    Completion,
    Document,
    NothingToTrain,
    WeightedChat,
    as_list,
    as_string,
    kind_of,
    parse_messages,
    weighted,
    with_arguments_parsed,
)

_MAIN = ("messages", "conversations", "text", "completion", "answer")
_LIST_START = ('[{"', "[{'")  # of messages in a table's cell


def parts_of(value: Any, columns: Columns) -> dict[str, str]:
    """The key that holds each part of the record. A ValueError says why there are none."""
    if not isinstance(value, dict):
        raise ValueError(f'expected an object such as {{"text": "..."}}, found {kind_of(value)}.')
    if parts := find_parts(tuple(key for key in value if value[key] is not None), columns):
        return parts
    if parts := find_parts(tuple(value), columns):
        empty = next(key for key in parts.values() if value[key] is None)
        if "answer" in parts:
            raise NothingToTrain(f'"{empty}" is empty.')
    found = ", ".join(quoted([key]) + " (null)" * (value[key] is None) for key in list(value)[:12])
    if not columns.pairs and [fold(key) for key in value if value[key] is not None] == ["prompt"]:
        raise ValueError('"completion" is missing or null. Give it a string.')
    raise ValueError(no_shape(found or "no keys", columns))


def parts_in_row(row: dict[str, str], columns: Columns) -> dict[str, str]:
    """As `parts_of`, for a table, which has an empty cell where JSON has null."""
    parts = find_parts(tuple(row), columns)
    empty = [key for part, key in parts.items() if part in _MAIN and not row[key].strip()]
    if not empty:
        return parts
    if parts := find_parts(tuple(key for key in row if row[key].strip()), columns):
        return parts  # The table mixes shapes.
    raise NothingToTrain(f'"{empty[0]}" is empty.')


def to_record(value: dict[str, Any], parts: dict[str, str], rules: int) -> Document | Completion | Chat:
    """The record, by these `rules` of `corpus.py`. A ValueError says what is wrong with it.

    >>> row = {"instruction": "Add.", "input": "2 + 2", "output": 4}
    >>> [message["content"] for message in to_record(row, parts_of(row, Columns()), 3).messages]
    ['Add.\\n\\n2 + 2', '4']
    """
    fields = {part: value[key] for part, key in parts.items()}
    if "text" in fields:
        return Document(as_string(fields["text"], parts["text"]))
    context = 0  # the messages whose replies are not trained on
    if "answer" in fields:
        messages = _exchange(fields, parts)
    elif "completion" in fields:
        if not any(isinstance(fields[part], list) for part in ("prompt", "completion")):
            return Completion(*(as_string(fields[part], parts[part]) for part in ("prompt", "completion")))
        asked = _turns(fields["prompt"], parts["prompt"], "user")
        messages, context = asked + _turns(fields["completion"], parts["completion"], "assistant"), len(asked)
    else:
        part = "messages" if "messages" in fields else "conversations"
        messages = parse_messages(fields[part], parts[part])
    if not any(message["role"] == "assistant" for message in messages[max(context, 1) :]):
        raise NothingToTrain('no "assistant" message answers another, so the chat has nothing to train on.')
    system = _text(fields, parts, "system") if rules > 2 else ""
    if system and messages[0]["role"] not in ("system", "developer"):
        messages, context = [{"role": "system", "content": system}, *messages], context + 1
    chat = Chat(messages, as_list(fields["tools"], parts["tools"]) if fields.get("tools", "") != "" else None)
    chat = weighted(chat) if rules > 1 else chat
    if given := [index for index in range(context) if messages[index]["role"] == "assistant"]:
        chat = WeightedChat(messages, chat.tools, tuple(sorted({*given, *getattr(chat, "untrained", ())})))
    return with_arguments_parsed(chat) if rules > 2 else chat


def from_cells(row: dict[str, str], parts: dict[str, str]) -> dict[str, Any]:
    """A table's row, in which a prompt and a completion that are both lists of messages are read as such."""
    keys = [parts[part] for part in ("prompt", "completion") if part in parts]
    if keys and all(row[key].startswith(_LIST_START) and "role" in row[key] for key in keys):
        return row | {key: as_list(row[key], key) for key in keys}
    return row


def _exchange(fields: dict[str, Any], parts: dict[str, str]) -> list[dict[str, Any]]:
    """A question and its answer, after any earlier pairs of them."""
    question = "\n\n".join(filter(None, (_text(fields, parts, part) for part in ("question", "input"))))
    answer = _text(fields, parts, "answer")
    if not (question and answer):
        raise NothingToTrain(f'"{parts["answer" if question else "question"]}" is empty.')
    pairs = as_list(fields["history"], parts["history"]) if fields.get("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f'"{parts["history"]}" must be a list of [question, answer] pairs.')
    turns = [
        {"role": role, "content": content}
        for pair in (*pairs, (question, answer))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return parse_messages(turns, "history")


def _text(fields: dict[str, Any], parts: dict[str, str], part: str) -> str:
    """Without white space around it, which nobody sees in a cell. A whole number has only one spelling."""
    value = fields.get(part, "")
    return str(value) if type(value) is int else as_string(value, parts.get(part, part)).strip()


def _turns(value: Any, key: str, role: str) -> list[dict[str, Any]]:
    return parse_messages([{"role": role, "content": value}] if isinstance(value, str) else value, key)
