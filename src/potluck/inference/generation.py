"""Generation: a prompt goes in by chunks of one size and then a token at a time, so two graphs serve all."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from potluck.errors import Error
from potluck.graph.caches import PLACEHOLDER_SLOTS, with_caches
from potluck.graph.ir import Graph
from potluck.graph.nested import flatten
from potluck.graph.plan import Plan
from potluck.inference.engine import Engine
from potluck.inference.layouts import Arranged
from potluck.text import decoding

CHUNK = 32  # Tokens of a prompt that go in together.
_FEWEST_SLOTS = 256
_BATCH_AXES = (0, 0, None, 0)  # Of a step's inputs.
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Generator:
    model: Any
    engine: Engine
    max_batch: int | None
    max_length: int | None

    def generate(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, **options: Any
    ) -> torch.Tensor:
        decoding.Step(self.model)  # Refuses a model that cannot generate, before its options are read.
        with self.engine.using(alone=True):
            return decoding.generate(
                self.model, self._begin, input_ids, attention_mask, self.max_length, **options
            )

    def plan(self, batch: int, length: int, reserve: bool = False) -> Plan:
        """The plan of one decoding step, with the peak memory of reading the prompt if that is higher."""
        decoding.Step(self.model)
        self._check_batch(batch)
        decoding.check_length(self.model, length, self.max_length, f"{length} tokens")
        with self.engine.using():
            steps = self._steps(batch, self._slots(length), greedy=True)
            if reserve:
                self.engine.reserve(*steps)
            prefill, decode = map(self.engine.describe, steps)
        return replace(decode, peak_bytes=list(map(max, prefill.peak_bytes, decode.peak_bytes)))

    def _check_batch(self, batch: int) -> None:
        if self.max_batch and batch > self.max_batch:
            raise ValueError(f"There are {batch} prompts, but this program's max_batch is {self.max_batch}.")

    def _slots(self, length: int) -> int:
        """Attention reads every slot, so unless max_length fixes their number it doubles as needed."""
        return (
            CHUNK
            + -(-(self.max_length or max(_FEWEST_SLOTS, 1 << (length - 1).bit_length())) // CHUNK) * CHUNK
        )

    def _begin(self, mask: torch.Tensor, new: int, greedy: bool) -> decoding.Advance:
        batch, prompt = mask.shape
        self._check_batch(batch)
        slots, padding = self._slots(prompt + new), -prompt % CHUNK
        prefill, decode = steps = self._steps(batch, slots, greedy)
        self.engine.reserve(*steps)
        real = torch.ones(batch, slots, dtype=torch.bool)
        real[:, : padding + prompt] = torch.nn.functional.pad(mask.bool(), (padding, 0))
        positions = (real.cumsum(1) - 1).clamp(min=0)
        every, filled = torch.arange(slots), 0

        def run(step: Arranged, tokens: torch.Tensor) -> torch.Tensor:
            nonlocal filled
            start, filled = filled, filled + tokens.shape[1]
            return self.engine.run(
                step, [tokens, positions[:, start:filled], every[start:filled], real], _CPU
            )[0]

        def advance(tokens: torch.Tensor) -> torch.Tensor:
            if filled:
                return run(decode, tokens)
            *earlier, last = torch.nn.functional.pad(tokens, (padding, 0)).split(CHUNK, dim=1)
            for chunk in earlier:
                run(prefill, chunk)
            return run(prefill, last)

        return advance

    def _steps(self, batch: int, slots: int, greedy: bool) -> tuple[Arranged, Arranged]:
        def arrange() -> tuple[Arranged, Arranged]:
            graphs = self.engine.remembered(
                ("steps", batch), lambda: [self._capture(batch, n) for n in (CHUNK, 1)]
            )
            chunk, token = (with_caches(graph, graph.inputs[2], slots, greedy) for graph in graphs)
            prefill = self.engine.arrange(chunk, _BATCH_AXES)
            decode = self.engine.arrange(token, _BATCH_AXES, prefill.schedule.homes())
            caches = [
                {w: at for w, at in step.schedule.homes().items() if w.is_cache} for step in (prefill, decode)
            ]
            if caches[0] != caches[1]:
                raise Error(
                    "This model's cache cannot be laid out alike for prompts and new tokens. Use one device."
                )
            return prefill, decode

        return self.engine.remembered(("generation", batch, slots, greedy), arrange)

    def _capture(self, batch: int, count: int) -> Graph:
        tokens = torch.zeros(batch, count, dtype=torch.int64)
        real = torch.zeros((), dtype=torch.bool).expand(batch, PLACEHOLDER_SLOTS)
        tensors, form = flatten(((tokens, tokens, tokens[0], real), {}))
        graph = self.engine.capture(decoding.Step(self.model), form, tensors).graph
        # Pins name the model's own submodules, not the step's.
        return replace(graph, ops=tuple(replace(op, module=op.module.partition(".")[2]) for op in graph.ops))
