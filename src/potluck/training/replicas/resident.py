"""A model whose weights, gradients and optimizer state stay on a Vulkan device."""

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from potluck.backends.interface import Region
from potluck.backends.regions import allocate_regions, read_into
from potluck.backends.vulkan.handwritten import TYPES, VulkanBackend
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Schedule
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.export import CaptureError
from potluck.compiler.trace.gradients import Function
from potluck.compiler.trace.text import TextWasRead, without_text
from potluck.compiler.trace.tree_spec import TreeSpec, flatten
from potluck.errors import Error
from potluck.ir.graph import Weight
from potluck.optim.kernels.vulkan import VulkanAdamW
from potluck.runtime.device_memory import Residence
from potluck.runtime.executor import Executor, Route, plainly
from potluck.runtime.staging import StagingBuffer
from potluck.runtime.training_schedule import schedule_step

__all__ = ["CaptureError", "Resident"]

_SHAPES = 128  # How many of the latest shapes stay ready. They share one arena.
_MANY_SHAPES = 48


class OutOfMemory(Error, MemoryError):
    """The step needs more than the device has. A smaller batch may fit."""


@dataclass
class _Ready:
    schedule: Schedule
    holding: frozenset[int]  # The parameters that have a gradient after it.
    mailed: Sequence[tuple[int, Tensor]]  # Which of the batch's tensors go where in the mailbox.
    uploaded: Sequence[int]
    seeded: bool
    results: Tensor
    route: Route | None = None


class Resident:
    """The model on the host is a mirror: it gives shapes and modes, and its tensors name the device's.

    Nothing crosses unless it is asked for, but for each batch and its loss.
    """

    def __init__(self, model: nn.Module, device: str) -> None:
        named = [*model.named_parameters(), *model.named_buffers()]
        for name, tensor in named:
            if tensor.dtype not in TYPES or tensor.layout != torch.strided:
                kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
                raise CaptureError(
                    f"{name} is a {kind} tensor, which {device} cannot hold. Make it dense and float32, as "
                    'model.float() does, or train on "cpu" or "cuda:N".'
                )
        self.fallbacks: set[str] = set()  # The operations that have run on the CPU.
        self.written_buffers: set[Tensor] = set()
        self._modules = list(model.modules())
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # A weight that is named by a string is the caller's to fill.
        weights = {id(t): Weight(name, tuple(t.shape), t.dtype) for name, t in named}
        self._mirrors = {weights[id(tensor)]: tensor for _, tensor in named}
        self._gradients = [
            Weight(f"gradient of {weights[id(p)].source}", tuple(p.shape), p.dtype) for p in self._parameters
        ]
        self.captures = Captures(model, weights)
        self._ready: OrderedDict[Hashable, _Ready] = OrderedDict()
        self._bound: _Ready | None = None  # The latest to run.
        self._prepared = 0
        self._reading_text: set[Function] = set()
        self._holding: frozenset[int] = frozenset()
        self._places: dict[frozenset[int], dict[Tensor, tuple[Region, Region]]] = {}

        self._machine = Machine([device], [None])
        backend = self._machine.backends[0]
        assert isinstance(backend, VulkanBackend)
        self._backend, self._optimizer = backend, VulkanAdamW(backend)
        self._residence, self._executor = Residence(self._machine, _SHAPES), Executor()
        try:
            held = [*weights.values(), *self._gradients]
            regions = dict(zip(held, allocate_regions(backend, [w.nbytes for w in held]), strict=True))
            self._residence.adopt(0, regions)
            self._regions = {key: regions[weight] for key, weight in weights.items()}
            self._gradient_regions = [regions[weight] for weight in self._gradients]
            self._mailbox = StagingBuffer(backend)
            self.upload(self._mirrors.values())
        except BaseException:
            self.close()
            raise

    def run(
        self, function: Function, batch: Any, *, seed: int, gradients: bool, precision: str | None = None
    ) -> tuple[float, ...]:
        """The scalars that `function(model, batch)` returns. With `gradients`, the first one's are added."""
        try:
            tensors, form = flatten(batch)
        except TypeError as error:
            raise CaptureError(f"The batch cannot go to {self._backend.id}. {error}") from error
        ready = self._find(function, form, tensors, gradients, precision)
        self._residence.refresh()
        if ready is not self._bound or ready.route is None:
            self._bound = None
            with _as_out_of_memory():
                (steps,) = self._residence.reserve(ready.schedule)
            if ready.route is None or ready.route.steps is not steps:
                ready.route = Route(ready.schedule.graph, steps, True)
            self._bound = ready
        if ready.seeded:
            tensors.append(torch.tensor((seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device="cpu"))
        for index, slot in ready.mailed:
            slot.copy_(tensors[index].detach())
        with plainly() if ready.schedule.fallbacks else contextlib.nullcontext():
            self._executor.run(ready.route, [tensors[index] for index in ready.uploaded])
        self._backend.synchronize()
        if gradients:
            self._holding = ready.holding
        return tuple(ready.results.tolist())

    def _find(
        self,
        function: Function,
        form: TreeSpec,
        tensors: Sequence[Tensor],
        gradients: bool,
        precision: str | None,
    ) -> _Ready:
        shapes = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
        modes = tuple([module.training for module in self._modules])
        rest = (function, shapes, modes, precision, self._holding if gradients else None)
        if (ready := self._ready.get(key := (form, rest))) is None and function not in self._reading_text:
            ready = self._ready.get(key := (without_text(form), rest))
        if ready is None:
            try:
                ready = self._ready[key] = self._prepare(function, key[0], tensors, gradients, precision)
            except TextWasRead:
                self._reading_text.add(function)
                return self._find(function, form, tensors, gradients, precision)
            if len(self._ready) > _SHAPES:
                self._ready.popitem(last=False)
        elif ready is not self._bound:
            self._ready.move_to_end(key)
        return ready

    def _prepare(
        self,
        function: Function,
        form: TreeSpec,
        tensors: Sequence[Tensor],
        gradients: bool,
        precision: str | None,
    ) -> _Ready:
        captured, graph = self.captures.graph(function, form, tensors, self._parameters if gradients else ())
        targets = [self._gradients[i] for i in captured.reached]
        adding = {self._gradients[i] for i in self._holding}
        with _as_out_of_memory(), plainly():
            slots = self._mailbox.slots(graph)
            schedule = schedule_step(
                graph, targets, adding, captured.changed, slots, self._machine, bool(precision)
            )
        self._residence.adopt(0, slots.regions)
        self.fallbacks.update(op.name for op in schedule.fallbacks)
        self.written_buffers.update(self._mirrors[weight] for weight in captured.changed)
        self._prepared += 1
        if self._prepared == _MANY_SHAPES:
            warnings.warn(
                f"{self._backend.id} has compiled its step for {_MANY_SHAPES} kinds of batch, and each takes "
                "time. Pad sequences to a multiple of 32 or so, or give all images one size.",
                stacklevel=2,
            )
        mailed = [(graph.inputs.index(value), slots.tensors[pair[0]]) for value, pair in slots.inputs.items()]
        uploaded = list(map(graph.inputs.index, schedule.graph.inputs))
        seeded = len(tensors) in (*uploaded, *dict(mailed))
        holding = self._holding.union(captured.reached)
        return _Ready(schedule, holding, mailed, uploaded, seeded, slots.tensors[slots.results])

    @property
    def has_gradients(self) -> bool:
        return bool(self._holding)

    def clear_gradients(self) -> None:
        """Free: the next run overwrites them."""
        self._holding = frozenset()

    def download_gradients(self) -> None:
        """Set each parameter's `grad` to a new tensor, or to None if no run has reached it."""
        pairs = []
        for index, (parameter, region) in enumerate(
            zip(self._parameters, self._gradient_regions, strict=True)
        ):
            parameter.grad = torch.empty_like(parameter) if index in self._holding else None
            pairs += [] if parameter.grad is None else [(region, parameter.grad)]
        read_into(self._backend, pairs)

    def upload_gradients(self) -> None:
        given = {i: p.grad for i, p in enumerate(self._parameters) if p.grad is not None}
        for index, gradient in given.items():
            self._backend.upload(self._gradient_regions[index], gradient.to(self._parameters[index].dtype))
        self._backend.synchronize()
        self._holding = frozenset(given)

    def step(self, optimizer: Optimizer, scale: float = 1.0, max_norm: float | None = None) -> None:
        """Queue an `AdamW4bit`'s step, with its groups' options and the device's state."""
        if self._holding not in self._places:
            self._places[self._holding] = {
                self._parameters[i]: (self._regions[id(self._parameters[i])], self._gradient_regions[i])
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
        arena = max((sum(ready.schedule.memory[0].blocks) for ready in self._ready.values()), default=0)
        held = sum(region.nbytes for region in (*self._regions.values(), *self._gradient_regions))
        return held + self.state_bytes() + arena

    def download(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these parameters and buffers of the mirror."""
        read_into(self._backend, ((self._regions[id(tensor)], tensor) for tensor in tensors))

    def upload(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._backend.upload(self._regions[id(tensor)], tensor)
        self._backend.synchronize()

    def synchronize(self) -> None:
        self._backend.synchronize()

    def close(self) -> None:
        self._bound = None
        self._ready.clear()  # They point into the mailbox.
        with contextlib.ExitStack() as stack:
            for part in (self._machine, self._optimizer, self._residence, self._executor):
                stack.callback(part.close)


@contextlib.contextmanager
def _as_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if any(words in str(error) for words in ("out of memory", "does not fit", "allocates at most")):
            raise OutOfMemory(str(error)) from error
        raise
