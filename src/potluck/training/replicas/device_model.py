"""A loss and its gradients as compiled steps, over weights that stay on the device."""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from potluck.compiler.planning.schedule import Schedule
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.gradients import Function, Gradients, MakeDraws, shared_draws
from potluck.compiler.trace.text import TextWasRead, without_text
from potluck.compiler.trace.tree_spec import TreeSpec, flatten
from potluck.compiler.training import schedule_step, step_graph
from potluck.errors import CaptureError
from potluck.ir.ops import unrolled
from potluck.runtime.executor import plainly
from potluck.runtime.staging import StagingBuffer
from potluck.training.replicas.device_weights import DeviceWeights


class _Outdated(Exception):
    """A trace wrote to a frozen parameter, which is state from now on."""


@dataclass
class _CompiledStep:
    schedule: Schedule
    holding: frozenset[int]  # The parameters that have a gradient after it.
    staged: Sequence[tuple[int, Tensor]]  # Which of the batch's tensors go where in the staging buffer.
    uploaded: Sequence[int]
    seeded: bool
    results: Tensor


class DeviceModel(DeviceWeights):
    """Nothing crosses unless it is asked for, but for each batch and its loss."""

    def __init__(self, model: nn.Module, device: str, draws: MakeDraws = shared_draws) -> None:
        super().__init__(model, device)
        self._draws, self._modules = draws, list(model.modules())
        self.fallbacks: set[str] = set()  # The operations that the device lacks, and that ran on the CPU.
        self.on_the_cpu: set[str] = set()  # Those, or on the CPU itself all.
        self.fuses_attention = True
        self.written_buffers: set[Tensor] = set()  # Also the parameters that a forward pass writes.
        self.captures = Captures()
        self._reading_text: set[Function] = set()
        self._revision = 0  # How often `weights` has changed.
        try:
            self._staging = StagingBuffer(self.session)
        except BaseException:
            self.close()
            raise

    def run(
        self, function: Function, batch: Any, *, seed: int, gradients: bool, precision: str | None = None
    ) -> tuple[float, ...]:
        """The scalars that `function(model, batch)` returns. With `gradients`, the first one's are added."""
        try:
            tensors, spec = flatten(batch)
        except TypeError as error:
            raise CaptureError(f"The batch cannot go to {self.backend.id}. {error}") from error
        step = self._find(function, spec, tensors, gradients, precision)
        self.wait_for_torch()
        self.session.refresh()
        if step.seeded:
            tensors.append(torch.tensor((seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device="cpu"))
        for index, slot in step.staged:
            slot.copy_(tensors[index].detach())
        with plainly() if self.in_torch or step.schedule.fallbacks else contextlib.nullcontext():
            self.session.start(step.schedule, [tensors[index] for index in step.uploaded])()
        self.backend.synchronize()
        if gradients:
            self.holding = step.holding
        return tuple(step.results.tolist())

    def _find(
        self,
        function: Function,
        spec: TreeSpec,
        tensors: Sequence[Tensor],
        gradients: bool,
        precision: str | None,
    ) -> _CompiledStep:
        shapes = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
        # torch's devices compute as they do under autocast. Vulkan narrows only the products' operands.
        autocast = self.in_torch and precision == "bf16"
        modes = tuple([module.training for module in self._modules])
        traced = (function, modes, gradients, autocast, self._revision)
        rest = (traced, shapes, precision, self.fuses_attention, self.holding if gradients else None)
        if step := self.session.known((spec, rest)):
            return step
        used = spec if function in self._reading_text else without_text(spec)
        subject = Gradients(
            function,
            self.model,
            self.parameters if gradients else (),
            self.weights,
            self.sources,
            self._draws,
            autocast,
        )
        try:
            return self.session.remembered(
                (used, rest),
                lambda: self._compile(traced, subject, used, tensors, bool(precision) and not self.in_torch),
            )
        except TextWasRead:
            self._reading_text.add(function)
        except _Outdated:
            self._revision += 1
        return self._find(function, spec, tensors, gradients, precision)

    def _compile(
        self, key: Hashable, subject: Gradients, spec: TreeSpec, tensors: Sequence[Tensor], halves: bool
    ) -> _CompiledStep:
        captured, binding = self.captures.find(key, subject, spec, tensors)
        (reached, changed), machine = captured.signature, self.session.machine
        if frozen := [weight for weight in changed if not weight.is_cache]:
            self.make_writable(frozen)
            raise _Outdated
        targets, adding = [self.gradients[i] for i in reached], {self.gradients[i] for i in self.holding}
        with plainly():
            graph = step_graph(captured, binding, machine, targets, adding, halves, self.fuses_attention)
            slots = self._staging.slots(graph)
            schedule = schedule_step(graph, machine, [slots.results, *changed], slots.inputs)
        self.fallbacks.update(op.name for op in schedule.fallbacks)
        ran = [run.split.ops for run in schedule.runs if run.device == machine.fallback]
        self.on_the_cpu.update(op.name for ops in ran for op in unrolled(ops))
        self.written_buffers.update(self.mirrors[weight] for weight in changed)
        staged = [(graph.inputs.index(value), slots.tensors[pair[0]]) for value, pair in slots.inputs.items()]
        uploaded = list(map(graph.inputs.index, schedule.graph.inputs))
        seeded = len(tensors) in (*uploaded, *dict(staged))
        return _CompiledStep(
            schedule, self.holding.union(reached), staged, uploaded, seeded, slots.tensors[slots.results]
        )
