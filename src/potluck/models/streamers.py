"""Streamers, in transformers' sense: they are given the prompt, then each new token, and then the end."""

import re
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch


class Stopwatch:
    """Notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def steps_per_second(self) -> float:
        """Counted from the first new token, to leave out the prompt's time, if there were more tokens."""
        times = self.times[1:] if len(self.times) > 2 else self.times
        return (len(times) - 1) / (times[-1] - times[0])


class TextStream(Stopwatch):
    """Follows each row's new text, and writes it as it comes. It is also the criterion that stops a row."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None] | None, stops: Sequence[str]) -> None:
        super().__init__()
        self._start = partial(Reply, tokenizer, write or (lambda text: None), stops)
        self.replies: list[Reply] = []

    def put(self, tokens: torch.Tensor) -> None:
        super().put(tokens)
        if not self.replies:
            self.replies = [self._start(row) for row in tokens[:, -4:].tolist()]
            return
        for reply, token in zip(self.replies, tokens.tolist(), strict=True):
            reply.add(token)

    def end(self) -> None:
        for reply in self.replies:
            reply.flush(last=True)

    def __call__(self, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([reply.stopped for reply in self.replies], device=tokens.device)


class Reply:
    """One row's new text, up to the first of `stops`. Text that may be the start of one is held back."""

    def __init__(
        self,
        tokenizer: Any,
        write: Callable[[str], None],
        stops: Sequence[str],
        earlier: list[int],
        special: bool = False,
    ) -> None:
        """With `special`, special tokens are spelled out."""
        self._special = special
        self._tokenizer, self._write, self._stops = tokenizer, write, stops
        self._earlier = earlier  # Tokens that are decoded already, and kept only to decode the next.
        self._new: list[int] = []
        self._held = ""
        self.count, self.stopped = 0, False

    def add(self, token: int) -> None:
        if not self.stopped:
            self._new.append(token)
            self.count += 1
            self.flush(last=False)

    def flush(self, last: bool) -> None:
        more = continuation(self._tokenizer, self._earlier, self._new, self._special)
        if self.stopped or not (last or (more and not more.endswith("\ufffd"))):
            return
        self._earlier, self._new, text = self._new, [], self._held + more
        shown = before_stop(text, self._stops)
        self.stopped = shown != text
        if not (self.stopped or last):
            starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
            shown = text[: next(starts, None)]
        self._held = text[len(shown) :]
        if shown:
            self._write(shown)


def before_stop(text: str, stops: Sequence[str]) -> str:
    """The text before the stop that is complete first.

    >>> before_stop("one, two, three", ["two, th", "wo"])
    'one, t'
    """
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return text[: min(found)[1]] if found else text


def continuation(tokenizer: Any, earlier: list[int], new: list[int], special: bool = False) -> str:
    """The text that `new` adds. Decoded alone, its first word could lose its space."""
    options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
    before, after = tokenizer.decode(earlier, **options), tokenizer.decode(earlier + new, **options)
    whole = after.startswith(before) and not before.endswith("\ufffd")  # Or a character lies across the two.
    return after[len(before) :] if whole else tokenizer.decode(new, **options)


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """What a token adds to a text in UTF-8, which may be only a part of a character."""
    text = continuation(tokenizer, tokenizer.encode("a", add_special_tokens=False), [token], special=True)
    if "\ufffd" not in text:
        return text.encode()
    piece = tokenizer.convert_ids_to_tokens(token)
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):  # SentencePiece's name for a byte.
        return bytes.fromhex(piece[3:5])
    letters = _byte_letters()
    return bytes(map(letters.__getitem__, piece)) if letters.keys() >= {*piece} else text.encode()


@cache
def _byte_letters() -> dict[str, int]:
    """The letters by which byte-level vocabularies, such as GPT-2's, spell bytes."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}
