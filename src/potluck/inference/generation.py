"""Generation: a prompt goes in by chunks of one size and then a token at a time, so two graphs serve all."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from potluck.compiler.inference import Compiler
from potluck.compiler.passes.caches import choosing_greedily, feeding_itself
from potluck.compiler.planning.layouts import CompiledGraph
from potluck.compiler.planning.plan import Plan
from potluck.compiler.trace.capture import Capture
from potluck.errors import CaptureError, Error, NotForTheEngine
from potluck.ir.graph import Graph
from potluck.models import decoding
from potluck.runtime.session import Session

CHUNK = 32  # Tokens of a prompt that go in together.
_FEWEST_SLOTS = 256
_BATCH_AXES = (0, 0, None, 0)  # Of a step's inputs.
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Steps:
    prefill: CompiledGraph
    decode: CompiledGraph
    # The chosen token stays on the devices, so a step can be queued before the host knows it.
    feed_themselves: bool


@dataclass(frozen=True)
class Generator:
    model: Any
    compiler: Compiler
    session: Session
    max_batch: int | None
    max_length: int | None
    captures: list[Capture] = field(default_factory=list)

    def generate(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, **options: Any
    ) -> torch.Tensor:
        decoding.DecodingStep(
            self.model
        )  # Refuses a model that cannot generate, before its options are read.
        arguments = self.model, self._begin, input_ids, attention_mask, self.max_length
        return self.session.use(lambda: decoding.generate(*arguments, **options), alone=True)

    def plan(self, batch: int, length: int, reserve: bool = False) -> Plan:
        """The plan of one decoding step, with the peak memory of reading the prompt if that is higher."""
        decoding.DecodingStep(self.model)
        self._check(batch, length, f"{length} tokens")

        def describe() -> Plan:
            steps = self._steps(batch, self._slots(length), greedy=True)
            if reserve:
                self.session.reserve(steps.prefill.schedule, steps.decode.schedule)
            prefill, decode = (step.describe(self.session.machine) for step in (steps.prefill, steps.decode))
            return replace(decode, peak_bytes=list(map(max, prefill.peak_bytes, decode.peak_bytes)))

        return self.session.use(describe)

    def _check(self, batch: int, length: int, subject: str) -> None:
        self._check_batch(batch)
        decoding.check_length(self.model, length, self.max_length, subject)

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
        steps = self._steps(batch, slots, greedy)
        self.session.reserve(steps.prefill.schedule, steps.decode.schedule)
        real = torch.ones(batch, slots, dtype=torch.bool)
        real[:, : padding + prompt] = torch.nn.functional.pad(mask.bool(), (padding, 0))
        positions = (real.cumsum(1) - 1).clamp(min=0)
        every, filled = torch.arange(slots), 0
        queued: deque[Callable[[], list[torch.Tensor]]] = deque()

        def start(step: CompiledGraph, tokens: torch.Tensor) -> None:
            nonlocal filled
            first, filled = filled, filled + tokens.shape[1]
            inputs = [tokens, positions[:, first:filled], every[first:filled], real]
            results = self.session.start(step.schedule, step.scatter(inputs))
            queued.append(lambda: step.gather(results(), _CPU))

        def advance(tokens: torch.Tensor) -> torch.Tensor:
            if not filled:
                for chunk in torch.nn.functional.pad(tokens, (padding, 0)).split(CHUNK, dim=1):
                    if queued:
                        queued.pop()()
                    start(steps.prefill, chunk)
                return queued.pop()()[0]  # At once: the first decoding step may have kernels to compile.
            if not queued:
                start(steps.decode, tokens)
            if steps.feed_themselves and filled < padding + prompt + new - 1:
                start(steps.decode, tokens[:, :1])  # The device works on while the host handles a token.
            return queued.popleft()()[0]

        return lambda tokens: self.session.driving(lambda: advance(tokens))

    def _steps(self, batch: int, slots: int, greedy: bool) -> _Steps:
        def arrange() -> _Steps:
            graphs = [self._graph(batch, count, slots, greedy) for count in (CHUNK, 1)]
            machine = self.session.machine
            queues = not any(backend.blocking for backend in machine.backends[: machine.asked])
            ahead = greedy and queues and 1 in (batch, self.compiler.layout.replicas)
            if ahead and (steps := self._arrange(*map(feeding_itself, graphs))):
                return _Steps(*steps, feed_themselves=True)
            if steps := self._arrange(*graphs):
                return _Steps(*steps, feed_themselves=False)
            raise Error(
                "This model's cache cannot be laid out alike for prompts and new tokens. Use one device."
            )

        return self.session.remembered(("generation", batch, slots, greedy), arrange)

    def _arrange(self, chunk: Graph, token: Graph) -> tuple[CompiledGraph, CompiledGraph] | None:
        """None unless both steps keep each cache up to date, on the same devices."""
        prefill = self.compiler.arrange(chunk, _BATCH_AXES, self.session.homes())
        decode = self.compiler.arrange(token, _BATCH_AXES, prefill.schedule.homes())
        first, second = (
            {weight: devices for weight, devices in step.schedule.homes().items() if weight.is_cache}
            for step in (prefill, decode)
        )
        return (prefill, decode) if first == second and decode.schedule.writes_every_cache() else None

    def _graph(self, batch: int, count: int, slots: int, greedy: bool) -> Graph:
        try:
            graph = self.compiler.step(self.captures, decoding.DecodingStep(self.model), batch, count, slots)
        except CaptureError as error:
            raise NotForTheEngine(
                f"the code of a {self.model.config.model_type} model takes no cache of fixed length"
            ) from error
        return choosing_greedily(graph) if greedy else graph
