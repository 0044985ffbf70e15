"""One sample as the model will see it, with the trained tokens marked."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from potluck.data.store import IGNORED
from potluck.data.tokenizers import Tokenizer

_WIDTH = 100  # characters in a line, beside its mark
_LINES = 16  # that are shown of a stretch, at most


def show_sample(sample: tuple[np.ndarray, np.ndarray], tokenizer: Tokenizer) -> str:
    r"""Special tokens are spelled out, and so is whatever a terminal would obey or hide.

    The marks are in the margin, where no text can pose as one, and need no colour.

    >>> from potluck.data.tokenizers import ByteTokenizer
    >>> sample = np.array([*b"Hi\nYo"]), np.array([IGNORED, IGNORED, *b"Yo", 256])
    >>> print(show_sample(sample, ByteTokenizer()))
    A sample of 6 tokens, of which 3 are trained on:
            | Hi\n
    trained | Yo<|end|>
    """
    inputs, targets = (each.tolist() for each in sample)
    tokens = inputs + targets[-1:] * (targets[-1] != IGNORED)
    trained = [False, *(target != IGNORED for target in targets)][: len(tokens)]
    lines = [f"A sample of {len(tokens):,} tokens, of which {sum(trained):,} are trained on:"]
    end, shown = 0, 0
    for flag, run in groupby(trained):
        end += len(list(run))
        # Each stretch is decoded after those before it: alone, it might lose its first space.
        text = tokenizer.spell(tokens[:end])
        text = text if end == len(tokens) else text.rstrip("\ufffd")  # A character may span two stretches.
        lines += [f"{'trained' if flag else '':7} | {line}" for line in _shortened([*_lines(text[shown:])])]
        shown = len(text)
    return "\n".join(lines)


def _lines(text: str) -> Iterator[str]:
    line = ""
    for character in text:
        line += character if character.isprintable() else character.encode("unicode_escape").decode()
        if character == "\n" or len(line) >= _WIDTH:
            yield line
            line = ""
    if line:
        yield line


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _LINES + 1:
        return lines
    return [*lines[: _LINES // 2], f"[{len(lines) - _LINES:,} more lines]", *lines[-_LINES // 2 :]]
