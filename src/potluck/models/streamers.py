"""Streamers, in transformers' sense: they are given the prompt, then each new token, and then the end."""

import time
from collections.abc import Callable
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
    """Writes one row's new text as it comes."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__()
        self._tokenizer, self._write = tokenizer, write
        self._tokens: list[int] = []
        self._shown = 0  # how many of them are written already, and kept only to decode the next

    def put(self, tokens: torch.Tensor) -> None:
        super().put(tokens)
        if len(self.times) == 1:
            self._tokens = tokens[0, -4:].tolist()
            self._shown = len(self._tokens)
        else:
            self._tokens.append(int(tokens[0]))
            self._flush(whole_characters=True)

    def end(self) -> None:
        self._flush(whole_characters=False)

    def _flush(self, whole_characters: bool) -> None:
        text = continuation(self._tokenizer, self._tokens[: self._shown], self._tokens[self._shown :])
        if text and not (whole_characters and text.endswith("\ufffd")):
            self._write(text)
            self._tokens = self._tokens[self._shown :]
            self._shown = len(self._tokens)


def continuation(tokenizer: Any, earlier: list[int], new: list[int]) -> str:
    """The text that `new` adds. Decoded alone, its first word could lose its space."""
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    before, after = tokenizer.decode(earlier, **options), tokenizer.decode(earlier + new, **options)
    return after[len(before) :] if after.startswith(before) else tokenizer.decode(new, **options)
