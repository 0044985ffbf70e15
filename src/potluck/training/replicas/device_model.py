"""A model whose weights, gradients and optimizer state stay on a device that runs compiled graphs."""

import contextlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Schedule
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.gradients import Function, Gradients, MakeDraws, shared_draws
from potluck.compiler.trace.text import TextWasRead, without_text
from potluck.compiler.trace.tree_spec import TreeSpec, flatten
from potluck.compiler.training import schedule_step, step_graph
from potluck.errors import CaptureError
from potluck.ir.graph import DeviceState, Weight
from potluck.optim.kernels.vulkan import ALIGNMENT, Places, VulkanAdamW
from potluck.runtime.executor import plainly
from potluck.runtime.session import Session
from potluck.runtime.staging import StagingBuffer
from potluck.runtime.tensors import download, upload
from potluck.weights.sources import Sources

_SHAPES = 128  # How many of the latest shapes stay ready. They share one arena.


@dataclass
class _CompiledStep:
    schedule: Schedule
    holding: frozenset[int]  # The parameters that have a gradient after it.
    staged: Sequence[tuple[int, Tensor]]  # Which of the batch's tensors go where in the staging buffer.
    uploaded: Sequence[int]
    seeded: bool
    results: Tensor


class DeviceModel:
    """The model on the host is a mirror: it gives shapes and modes, and its tensors name the device's.

    Nothing crosses unless it is asked for, but for each batch and its loss.
    """

    def __init__(self, model: nn.Module, device: str, draws: MakeDraws = shared_draws) -> None:
        self._draws = draws
        self.session = Session(Machine([device], [None]), _SHAPES)
        self._backend = self.session.machine.backends[0]
        named = [*model.named_parameters(), *model.named_buffers()]
        for name, tensor in named:
            if not self._backend.holds(tensor.dtype) or tensor.layout != torch.strided:
                kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
                raise CaptureError(
                    f"{name} is a {kind} tensor, which {device} cannot hold. Make it dense and float32, as "
                    'model.float() does, or train on "cpu" or "cuda:N".'
                )
        self.fallbacks: set[str] = set()  # The operations that have run on the CPU.
        self.fuses_attention = True
        self.written_buffers: set[Tensor] = set()
        self.captures, self._sources = Captures(), Sources()
        self._model, self._modules = model, list(model.modules())
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._weights = {id(t): Weight(DeviceState(name), tuple(t.shape), t.dtype) for name, t in named}
        self._mirrors = {self._weights[id(tensor)]: tensor for _, tensor in named}
        self._gradients = [
            Weight(DeviceState(f"gradient of {self._weights[id(p)].source.name}"), tuple(p.shape), p.dtype)
            for p in self._parameters
        ]
        self._reading_text: set[Function] = set()
        self._holding: frozenset[int] = frozenset()
        self._places: dict[frozenset[int], Places] = {}
        self._optimizer = VulkanAdamW(self._backend)
        try:
            held = self.session.hold(0, [*self._mirrors, *self._gradients], ALIGNMENT)
            self._on_device = dict(zip(self._weights, held, strict=False))  # By the mirror's id.
            self._gradients_on_device = held[len(self._mirrors) :]
            self._staging = StagingBuffer(self.session)
            self.upload(self._mirrors.values())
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
            raise CaptureError(f"The batch cannot go to {self._backend.id}. {error}") from error
        step = self._find(function, spec, tensors, gradients, precision)
        self.session.refresh()
        if step.seeded:
            tensors.append(torch.tensor((seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device="cpu"))
        for index, slot in step.staged:
            slot.copy_(tensors[index].detach())
        with plainly() if step.schedule.fallbacks else contextlib.nullcontext():
            self.session.start(step.schedule, [tensors[index] for index in step.uploaded])()
        self._backend.synchronize()
        if gradients:
            self._holding = step.holding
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
        traced = (function, tuple([module.training for module in self._modules]), gradients)
        rest = (traced, shapes, precision, self.fuses_attention, self._holding if gradients else None)
        if step := self.session.known((spec, rest)):
            return step
        used = spec if function in self._reading_text else without_text(spec)
        subject = Gradients(
            function,
            self._model,
            self._parameters if gradients else (),
            self._weights,
            self._sources,
            self._draws,
        )
        try:
            return self.session.remembered(
                (used, rest), lambda: self._compile(traced, subject, used, tensors, bool(precision))
            )
        except TextWasRead:
            self._reading_text.add(function)
            return self._find(function, spec, tensors, gradients, precision)

    def _compile(
        self, key: Hashable, subject: Gradients, spec: TreeSpec, tensors: Sequence[Tensor], halves: bool
    ) -> _CompiledStep:
        captured, binding = self.captures.find(key, subject, spec, tensors)
        (reached, changed), machine = captured.signature, self.session.machine
        targets, adding = [self._gradients[i] for i in reached], {self._gradients[i] for i in self._holding}
        with plainly():
            graph = step_graph(captured, binding, machine, targets, adding, halves, self.fuses_attention)
            slots = self._staging.slots(graph)
            schedule = schedule_step(graph, machine, [slots.results, *changed], slots.inputs)
        self.fallbacks.update(op.name for op in schedule.fallbacks)
        self.written_buffers.update(self._mirrors[weight] for weight in changed)
        staged = [(graph.inputs.index(value), slots.tensors[pair[0]]) for value, pair in slots.inputs.items()]
        uploaded = list(map(graph.inputs.index, schedule.graph.inputs))
        seeded = len(tensors) in (*uploaded, *dict(staged))
        return _CompiledStep(
            schedule, self._holding.union(reached), staged, uploaded, seeded, slots.tensors[slots.results]
        )

    @property
    def has_gradients(self) -> bool:
        return bool(self._holding)

    def clear_gradients(self) -> None:
        """Free: the next run overwrites them."""
        self._holding = frozenset()

    def download_gradients(self) -> None:
        """Set each parameter's `grad` to a new tensor, or to None if no run has reached it."""
        for index, parameter in enumerate(self._parameters):
            parameter.grad = torch.empty_like(parameter) if index in self._holding else None
        pairs = zip(self._gradients_on_device, self._parameters, strict=True)
        download((tensor, p.grad) for tensor, p in pairs if p.grad is not None)

    def upload_gradients(self) -> None:
        given = {i: p.grad.to(p.dtype) for i, p in enumerate(self._parameters) if p.grad is not None}
        upload((self._gradients_on_device[index], gradient) for index, gradient in given.items())
        self._holding = frozenset(given)

    def step(self, optimizer: Optimizer, scale: float = 1.0, max_norm: float | None = None) -> None:
        """Queue an `AdamW4bit`'s step, with its groups' options and the device's state."""
        if self._holding not in self._places:
            self._places[self._holding] = {
                self._parameters[i]: (self._on_device[id(self._parameters[i])], self._gradients_on_device[i])
                for i in sorted(self._holding)
            }
        self._optimizer.step(optimizer.param_groups, self._places[self._holding], scale, max_norm)

    def download_state(self) -> dict[Tensor, dict[str, Any]]:
        return self._optimizer.download_state()

    def upload_state(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        self._optimizer.upload_state(states)

    def state_bytes(self) -> int:
        return self._optimizer.state_bytes()

    def device_bytes(self) -> int:
        """Weights, gradients, optimizer state and the activations of the largest step."""
        memory = self.session.memories[0]
        held = sum(weight.nbytes for weight in (*self._mirrors, *self._gradients))
        return held + self.state_bytes() + sum(memory.arena_sizes)

    def download(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these parameters and buffers of the mirror."""
        download((self._on_device[id(tensor)], tensor) for tensor in tensors)

    def upload(self, tensors: Iterable[Tensor]) -> None:
        upload((self._on_device[id(tensor)], tensor) for tensor in tensors)

    def synchronize(self) -> None:
        self._backend.synchronize()

    def close(self) -> None:
        with contextlib.closing(self.session):
            self._optimizer.close()
