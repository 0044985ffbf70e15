"""One process's measurements of one model on one device: prompts and decoding, in tokens a second."""

import gc
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from potluck import load, schedule
from potluck.bench.harness.models import random_model
from potluck.bench.harness.timing import medians, rival_device
from potluck.models.streamers import Stopwatch

EAGER = "eager transformers"
MIX = "Q4_K_M"
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Request(NamedTuple):
    """With one new token, what is timed is the prompt: from the call to that token. Otherwise, decoding."""

    prompt: int
    tokens: int = 1
    sampling: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Trial:
    model: str
    device: str
    matrices: bool  # Whether Vulkan may use cooperative matrices.
    sides: Mapping[str, Mapping[str, Request]]  # For "fp16", "bf16", `MIX` or `EAGER`, requests by case.
    rounds: int
    folder: Path | None = None  # With the model's files, which the side `MIX` opens.

    def file(self, short: bool = False) -> Path:
        assert self.folder
        return self.folder / f"{self.model}-{MIX if MIX in self.sides else 'F16'}{'-short' * short}.gguf"

    def rehearse(self) -> None:
        """Import and compile what `measure` needs, on the first layers alone. Trials do this all at once."""
        for side in self.sides:
            self._measure(side, 1, num_hidden_layers=2)

    def measure(self) -> dict[str, dict[str, float]]:
        return {side: self._measure(side, self.rounds) for side in self.sides}

    def _measure(self, side: str, rounds: int, **sizes: int) -> dict[str, float]:
        speeds = self._speeds(side, rounds, sizes)
        gc.collect()  # The next side, or another process, needs the model's memory.
        torch.cuda.empty_cache()
        return dict(zip(self.sides[side], speeds, strict=True))

    def _speeds(self, side: str, rounds: int, sizes: Mapping[str, int]) -> list[float]:
        requests = self.sides[side].values()
        length = max(request.prompt + request.tokens for request in requests)
        home = rival_device(self.device) or "cpu"
        dtype = _DTYPES.get(side, torch.float16)
        if side == MIX:
            model = load(self.file(short=bool(sizes)))[0]
            model.generation_config.eos_token_id = None
        else:
            model = random_model(self.model, dtype, home, max_position_embeddings=length, **sizes)
        if side == EAGER:
            return medians(*(partial(speed_of, model, each, home) for each in requests), rounds=rounds)
        with schedule(model, devices=self.device, max_batch=1, max_length=length) as program:
            sides = [partial(speed_of, program, each, "cpu") for each in requests]
            # A longer request grows the arena, which unbinds the shorter ones. So the longest comes first.
            speed_of(program, max(requests, key=lambda request: request.prompt + request.tokens), "cpu")
            return medians(*sides, rounds=rounds)


def speed_of(generator: Any, request: Request, home: str) -> float:
    """The prompt is new each time, since the cache of an earlier one would be reused."""
    ids, watch = torch.randint(3, generator.config.vocab_size, (1, request.prompt)).to(home), Stopwatch()
    options = {"do_sample": True, **request.sampling} if request.sampling else {"do_sample": False}
    mask, start = torch.ones_like(ids), time.perf_counter()
    generator.generate(ids, attention_mask=mask, max_new_tokens=request.tokens, streamer=watch, **options)
    return watch.steps_per_second if request.tokens > 1 else request.prompt / (watch.times[1] - start)
