"""Which of a record's keys, or of a table's columns, say what. Imports no torch."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

# The names that each part of a record goes by.
NAMES = {
    "messages": ("messages",),
    "conversations": ("conversations", "conversation"),
    "text": ("text",),
    "prompt": ("prompt",),
    "completion": ("completion",),
    "question": ("instruction", "question", "query", "problem", "prompt", "user", "input"),
    "answer": ("output", "answer", "response", "solution", "reply", "assistant", "completion"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
}
KNOWN = tuple(dict.fromkeys(name for names in NAMES.values() for name in names))
# The parts that each shape of record needs, and those that it may have. The first that fits is taken.
_SHAPES = (
    (("messages",), ("system", "tools")),
    (("prompt", "completion"), ("system", "tools")),
    (("text",), ()),
    (("conversations",), ("system", "tools")),
    (("question", "answer"), ("input", "system", "history", "tools")),
)
_EXAMPLE = "--columns question=NAME,answer=NAME"


@dataclass(frozen=True)
class Columns:
    """What --columns says: pairs of a name that potluck knows and the data's own name, or its number."""

    pairs: tuple[tuple[str, str], ...] = ()
    none: bool = False  # whether tables are to be read as plain text

    @property
    def numbered(self) -> bool:
        return bool(self.pairs) and all(column.isdecimal() for _, column in self.pairs)


def parse_columns(text: str | None) -> Columns:
    """The flag's value, or a ValueError.

    >>> parse_columns("Question=Frage, kurz,answer=Antwort").pairs
    (('question', 'Frage, kurz'), ('answer', 'Antwort'))
    """
    if text is None or fold(text) == "none":
        return Columns(none=text is not None)
    pairs: dict[str, str] = {}
    for pair in re.split(r",(?=[^,=]*=)", text):
        name, _, column = (part.strip() for part in pair.partition("="))
        if fold(name) not in KNOWN or not column or fold(name) in pairs:
            raise ValueError(
                f"--columns cannot take {pair!r}. Give pairs as in {_EXAMPLE}, each once. Before the = goes "
                f"one of {', '.join(NAMES)}."
            )
        pairs[fold(name)] = column
    return Columns(tuple(pairs.items()))


def fold(name: str) -> str:
    """A name, whatever its letter case and spacing."""
    return "_".join(name.replace("\ufeff", "").lower().replace("-", " ").split())


@functools.lru_cache(64)
def find_parts(keys: tuple[str, ...], columns: Columns) -> dict[str, str]:
    """The key of each part of the shape that these keys make. Empty if they make none.

    >>> find_parts(("id", "Instruction", "input", "reply"), Columns())
    {'question': 'Instruction', 'answer': 'reply', 'input': 'input'}
    """
    named = {name: [key for key in keys if fold(key) == fold(column)] for name, column in columns.pairs}
    free = [key for key in keys if not any(key in chosen for chosen in named.values())]

    def candidates(part: str) -> list[str]:
        if chosen := [name for name in NAMES[part] if name in named]:
            if found := [key for name in chosen for key in named[name] if name != "input" or part == "input"]:
                return found
            if chosen != ["input"] or part == "input":
                return []
        return [key for name in NAMES[part] for key in free if fold(key) == name]

    for needed, optional in _SHAPES:
        if not set(named) <= {name for part in needed + optional for name in NAMES[part]}:
            continue
        found = {part: candidates(part) for part in needed + optional}
        if "question" in found:
            _tell_question_from_input(found)
        if all(found[part] for part in needed):
            for part, chosen in found.items():
                if len(chosen) > 1 and fold(chosen[0]) == fold(chosen[1]):
                    raise ValueError(f'"{fold(chosen[0])}" appears twice. Keep one.')
                if len(chosen) > 1:
                    raise ValueError(
                        f"{quoted(chosen)} could each be the {part}. Say which, with --columns {part}=NAME."
                    )
            return {part: chosen[0] for part, chosen in found.items() if chosen}
    return {}


def _tell_question_from_input(found: dict[str, list[str]]) -> None:
    """An "input" is the question only if nothing else is. Beside an instruction, a question is the input."""
    questions, inputs = found["question"], found["input"]
    if len(questions) > 1:
        questions = [key for key in questions if fold(key) != "input"] or questions
    if len(questions) == 2 and fold(questions[0]) == "instruction" != fold(questions[1]):
        inputs = [*inputs, questions.pop()]
    found |= {"question": questions, "input": [key for key in inputs if key not in questions]}


def no_shape(found: str, columns: Columns) -> str:
    """What to say of a record or a table whose keys, in `found`, make no shape."""
    if columns.pairs:
        asked = ",".join(f"{name}={column}" for name, column in columns.pairs)
        return (
            f"--columns {asked} does not fit; found {found}. Name a question and an answer, a prompt and a "
            "completion, messages, or a text."
        )
    return (
        'expected "messages", "conversations", "instruction" and "output", "question" and "answer", '
        f'"prompt" and "completion", or "text"; found {found}. Give other names as in {_EXAMPLE}.'
    )


def quoted(names: Iterable[str]) -> str:
    return ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in list(names)[:12])
