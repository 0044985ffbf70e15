"""JSON schemas as llguidance's grammars, to which a replica keeps a reply."""

import json
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher

from potluck.server.refusal import Refusal

# Given any white space that it likes, a weak model may write nothing else.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def grammar(choices: Sequence[tuple[str, dict[str, Any], str]], param: str, spaced: bool = False) -> str:
    """One of the choices: a text, JSON that follows a schema, and a text. If `spaced`, a space may lead."""
    names = " | ".join(f"choice{i}" for i in range(len(choices)))
    rules = [f'start: " "? ({names})' if spaced else f"start: {names}"]
    for i, (before, schema, after) in enumerate(choices):
        parts = (before and json.dumps(before), f"value{i}", after and json.dumps(after))
        rules += [
            f"choice{i}: {' '.join(parts)}",
            f"value{i}: %json {json.dumps(schema | {'x-guidance': _STYLE})}",
        ]
    result = LLMatcher.grammar_from_lark("\n".join(rules))
    if problem := LLMatcher.validate_grammar(result):
        reason = problem.partition("\n")[0][:300]
        raise Refusal(f"{param} has a schema that cannot be enforced: {reason}", param)
    return result
