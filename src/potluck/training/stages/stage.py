"""One stage's device, and the weights, gradients and optimizer state that it holds."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from potluck.compiler.passes.training.stores import fetching_for_the_host
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Schedule, assemble
from potluck.devices.eager import is_eager
from potluck.ir.builder import Builder
from potluck.ir.graph import Graph, Weight
from potluck.ir.ops import Value, aten
from potluck.optim.kernels.vulkan import ALIGNMENT, VulkanAdamW
from potluck.runtime.executor import plainly
from potluck.runtime.session import Session
from potluck.runtime.tensors import DeviceTensor, download, upload, upload_together

_SHAPES = 256  # Each micro-batch in flight counts.


class Stage:
    def __init__(self, machine: Machine) -> None:
        self.session, self.backend = Session(machine, _SHAPES), machine.backends[0]
        self.in_torch = is_eager(self.backend.id)
        self.shader = None if self.in_torch else VulkanAdamW(self.backend)
        self.tensors: dict[Weight, DeviceTensor] = {}

    def hold(self, weights: Sequence[Weight], mirrors: Mapping[Weight, Tensor]) -> list[Weight]:
        """Take memory for those that are new here, and return them. They start as their mirrors, or as 0."""
        if new := [weight for weight in weights if weight not in self.tensors]:
            self.tensors |= zip(new, self.session.hold(0, new, ALIGNMENT), strict=True)
            # The CPU shares the mirror's memory.
            upload((self.tensors[w], mirrors[w].data if w in mirrors else w.load()) for w in new)
        return new

    def view(self, weight: Weight) -> Tensor:
        """If `in_torch`: the device's own memory, valid until `close`."""
        return self.backend.view(self.tensors[weight].region, Value("", weight.shape, weight.dtype))

    def fetch(self, pairs: Iterable[tuple[Weight, Tensor]]) -> None:
        if not self.in_torch:
            return download((self.tensors[weight], tensor) for weight, tensor in pairs)
        for weight, tensor in pairs:
            tensor.detach().copy_(self.view(weight).detach())

    def send(self, pairs: Iterable[tuple[Weight, Tensor]]) -> None:
        if not self.in_torch:
            return upload_together([(self.tensors[weight], tensor) for weight, tensor in pairs])
        for weight, tensor in pairs:
            self.view(weight).copy_(tensor.detach())

    def read(self, weight: Weight) -> Tensor:
        """On the host. It is not to be written."""
        if self.in_torch:
            return self.view(weight).detach().cpu()
        self.fetch([(weight, tensor := torch.empty(weight.shape, dtype=weight.dtype, device="cpu"))])
        return tensor

    def zero(self, weights: tuple[Weight, ...]) -> None:
        if self.in_torch:
            for weight in weights:
                self.view(weight).zero_()
        elif weights:
            self._run(self.session.remembered(("zero", weights), lambda: self._scheduled(_zeroing(weights))))

    def squared_norm(self, weights: tuple[Weight, ...]) -> float:
        if not weights:
            return 0.0
        schedule = self.session.remembered(("norm", weights), lambda: self._scheduled(_squaring(weights)))
        return self._run(schedule)[0].item()

    def _scheduled(self, graph: Graph) -> Schedule:
        machine = self.session.machine
        graph = fetching_for_the_host(graph, lambda op: machine.supports(op, 0))
        return assemble(graph, dict.fromkeys(graph.ops, 0), machine, parallel=True)

    def _run(self, schedule: Schedule) -> list[Tensor]:
        with plainly():
            return self.session.start(schedule, [])()

    def wait_for_torch(self) -> None:
        """Before a run, which has a stream of its own."""
        if self.backend.torch_device.type == "cuda":
            torch.cuda.current_stream(self.backend.torch_device).synchronize()

    def close(self) -> None:
        with contextlib.closing(self.session):
            self.wait_for_torch()
            if self.shader:
                self.shader.close()


def _zeroing(weights: Sequence[Weight]) -> Graph:
    builder = Builder()
    for weight in weights:
        result = [(weight.shape, weight.dtype)]
        (zeros,) = builder.emit(aten.full.default, (list(weight.shape), 0), {"dtype": weight.dtype}, result)
        builder.emit(aten.copy_.default, (builder.weight(weight), zeros), {}, result)
    return builder.graph((), ())


def _squaring(weights: Sequence[Weight]) -> Graph:
    builder, sums = Builder(), []
    for weight in weights:
        wide = builder.cast(builder.weight(weight), torch.float32)
        flat = builder.view(wide, [wide.numel])
        squares = builder.one(aten.mul.Tensor, (flat, flat), flat.shape, flat.dtype)
        sums.append(builder.one(aten.sum.dim_IntList, (squares, [0], True), (1,), flat.dtype))
    total = sums[0]
    for each in sums[1:]:
        total = builder.one(aten.add.Tensor, (total, each), (1,), total.dtype)
    return builder.graph((), [total])
