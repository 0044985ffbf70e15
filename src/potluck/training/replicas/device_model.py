"""A loss and its gradients as compiled steps, over weights that stay on the device."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from potluck.compiler.planning.schedule import Schedule
from potluck.compiler.trace.gradients import Function, MakeDraws, shared_draws
from potluck.ir.graph import Weight
from potluck.ir.ops import unrolled
from potluck.runtime.executor import plainly
from potluck.runtime.staging import StagingBuffer
from potluck.training.replicas.device_weights import DeviceWeights
from potluck.training.replicas.step_compiler import Call, Compiled, StepCompiler


@dataclass
class _CompiledStep:
    schedule: Schedule
    holding: frozenset[int]  # The parameters that have a gradient after it.
    staged: Sequence[tuple[int, Tensor]]  # Which of the batch's tensors go where in the staging buffer.
    uploaded: Sequence[int]
    seeded: bool
    results: Tensor
    # For each parameter whose gradient goes to the host: what the call must be done with to update it.
    needs: Mapping[int, frozenset[Weight]]
    runs: int = 0


# Takes a run's scalars, and the indices of some of the parameters.
Finished = Callable[[tuple[float, ...], Sequence[int]], None]


class DeviceModel(DeviceWeights):
    """Nothing crosses unless it is asked for, but for each batch and its loss."""

    def __init__(
        self,
        model: nn.Module,
        device: str,
        draws: MakeDraws = shared_draws,
        limit: int | None = None,
        state_on_host: bool = False,
    ) -> None:
        super().__init__(model, device, limit, state_on_host)
        self.compiler = StepCompiler(self, draws)
        self.captures = self.compiler.captures
        self.fallbacks: set[str] = set()  # The operations that the device lacks, and that ran on the CPU.
        self.on_the_cpu: set[str] = set()  # Those, or on the CPU itself all.
        self.written_buffers: set[Tensor] = set()  # Also the parameters that a forward pass writes.
        self.largest: dict[
            bool, Compiled
        ] = {}  # The steps with the highest peak, with gradients and without.
        try:
            self._staging = StagingBuffer(self.session)
        except BaseException:
            self.close()
            raise

    def run(
        self,
        function: Function,
        batch: Any,
        *,
        seed: int,
        gradients: bool,
        precision: str | None = None,
        meanwhile: Callable[[], None] | None = None,
        finished: Finished | None = None,
    ) -> tuple[float, ...]:
        """The scalars that `function(model, batch)` returns. With `gradients`, the first one's are added.

        `meanwhile` is called while the device computes. So may `finished` be, with parameters on the host
        whose gradients are complete there, and which this run will not read again.
        """
        call = self.compiler.call(function, batch, gradients, precision, self.holding)
        step, tensors = self._find(call), list(call.tensors)
        self.wait_for_torch()
        self.session.refresh()
        if step.seeded:
            tensors.append(torch.tensor((seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device="cpu"))
        for index, slot in step.staged:
            slot.copy_(tensors[index].detach())
        mode = plainly if self.in_torch or step.schedule.fallbacks else contextlib.nullcontext
        memory = self.session.memories[0]
        try:
            # CUDA takes memory in a step's first run and to record its second, so those may fail anywhere.
            if finished and (step.runs >= 2 or not self.in_torch):
                memory.on_finished = _reporting(step, finished)
            with mode():
                wait = self.session.start(step.schedule, [tensors[index] for index in step.uploaded])
        finally:
            memory.on_finished = None
        try:
            if meanwhile is not None:
                meanwhile()
        finally:
            with mode():
                wait()
        self.backend.synchronize()
        step.runs += 1
        if gradients:
            self.holding = step.holding
        return tuple(step.results.tolist())

    def _find(self, call: Call) -> _CompiledStep:
        compiler, session = self.compiler, self.session
        if step := session.known(compiler.key(call, as_given=True)) or session.known(compiler.key(call)):
            return step
        compiled = compiler.within_limit(call)
        return session.remembered(compiler.key(call), lambda: self._admitted(call, compiled))

    def _admitted(self, call: Call, compiled: Compiled) -> _CompiledStep:
        graph, schedule, slots = compiled.graph, compiled.schedule, compiled.slots
        if compiled.peak >= self.largest.get(call.gradients, compiled).peak:
            self.largest[call.gradients] = compiled
        self.session.memories[0].reserved = compiled.reserved_bytes
        lacking = {op.name for op in schedule.fallbacks}
        if _has_experts(lacking) and not _has_experts(self.fallbacks):
            warnings.warn(
                f"{self.backend.id} has no kernel to train a mixture's experts. They run on the CPU, "
                'and their weights cross in every step, which is slow. "cuda:N" or "cpu" may be faster.',
                stacklevel=2,
            )
        self.fallbacks |= lacking
        ran = [run.split.ops for run in schedule.runs if run.device == self.machine.fallback]
        self.on_the_cpu.update(op.name for ops in ran for op in unrolled(ops))
        self.written_buffers.update(self.mirrors[weight] for weight in compiled.changed)
        views = self._staging.views(slots)
        staged = [(graph.inputs.index(value), views[pair[0]]) for value, pair in slots.inputs.items()]
        uploaded = list(map(graph.inputs.index, schedule.graph.inputs))
        seeded = len(call.tensors) in (*uploaded, *dict(staged))
        holding = self.holding.union(compiled.reached)
        used = {slots.results, *schedule.memory[0].streamed.values()}
        needs = {
            i: frozenset(used & {slots.results, self.gradients[i], self.weights[id(self.parameters[i])]})
            for i in compiled.reached
            if self.gradients[i] in used
        }
        return _CompiledStep(schedule, holding, staged, uploaded, seeded, views[slots.results], needs)


def _reporting(step: _CompiledStep, finished: Finished) -> Callable[[Sequence[Weight]], None]:
    waiting, done = dict(step.needs), set[Weight]()
    results = functools.cache(lambda: tuple(step.results.tolist()))

    def note(weights: Sequence[Weight]) -> None:
        done.update(weights)
        if ready := [index for index, needs in waiting.items() if needs <= done]:
            for index in ready:
                del waiting[index]
            finished(results(), ready)

    return note


def _has_experts(operations: set[str]) -> bool:
    return any("grouped_mm" in name for name in operations)
