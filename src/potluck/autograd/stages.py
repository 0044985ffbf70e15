"""The devices of a wrapped model, which tensors each is the home of, and a call's way through them.

A loop makes one call at a time, so stages take turns. Several devices add their memory, not their speed.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from potluck.autograd.device import Device, Frame
from potluck.compiler.call_stages import CallCutter, Piece, whole
from potluck.compiler.calls import Passes
from potluck.compiler.trace.capture import Capture
from potluck.devices.listing import DeviceRequest, resolve_devices
from potluck.devices.sizes import memory_limits
from potluck.ir.graph import Weight
from potluck.training.planning.limits import shared_limit

_FULL = 0.7  # The part of a GPU that weights and state take, before a CPU beside it is given any.
T = TypeVar("T")
Limits = tuple[tuple[str, int | None], ...]  # Each device's id and limit.


def chosen_devices(devices: DeviceRequest, memory: Any) -> Limits:
    """For "auto", the best one alone."""
    ids = resolve_devices(devices, vulkan=True)
    ids = ids[:1] if isinstance(devices, str) and devices.strip().lower() == "auto" else ids
    return tuple(zip(ids, memory_limits(memory, len(ids)), strict=True))


@dataclass(eq=False)
class Passage:
    """What one forward pass has left for its backward pass."""

    tensors: dict[Hashable, Tensor]  # By port.
    frames: list[tuple[Passes, Frame]] = field(default_factory=list)


class Stages:
    def __init__(self, limits: Limits) -> None:
        self.devices: list[Device] = []
        with contextlib.ExitStack() as stack:
            for name, given in limits:
                self.devices.append(Device(name, shared_limit(name, given, limits)))
                stack.callback(self.devices[-1].session.close)
            stack.pop_all()
        self.first = self.devices[0]
        self.in_torch = any(device.in_torch for device in self.devices)
        self._homes: dict[str, int] = {}  # By the tensor's name. None ever moves.
        self._taken = [0] * len(limits)  # The bytes of the tensors that are at home on each.

    def use(self, work: Callable[[], T]) -> T:
        """`Device.use`, of them all."""
        for device in self.devices[1:]:
            work = functools.partial(device.session.use, work)
        return self.first.use(work)

    def home(self, weight: Weight) -> Device:
        return self.devices[self._homes.get(weight.source.name, 0)]

    def pieces(self, capture: Capture, fuses_attention: bool, size: Callable[[Weight], int]) -> list[Piece]:
        """The first call that reads some tensors decides their homes. `size` is with gradient and state."""
        if len(self.devices) == 1:
            return [whole(capture)]
        if (key := ("pieces", fuses_attention)) not in capture.compiled:
            cutter, homes = CallCutter(capture, fuses_attention), dict(self._homes)
            new = [weight for weight in capture.signature.read if weight.source.name not in homes]
            if len(new) == len(capture.signature.read):
                homes |= cutter.homes(size, self._shares)
            capture.compiled[key], self._homes = cutter.pieces(homes, len(self.devices)), homes
            for weight in new:
                self._taken[homes[weight.source.name]] += size(weight)
        return capture.compiled[key]

    def _shares(self, nbytes: int) -> dict[int, int]:
        """In proportion to the room that is left. A CPU beside GPUs takes only what would crowd those."""
        rooms = {i: max(device.limit - self._taken[i], 1) for i, device in enumerate(self.devices)}
        gpus = {i: room for i, room in rooms.items() if self.devices[i].backend.id != "cpu"}
        cpus = {i: room for i, room in rooms.items() if i not in gpus}
        rest = max(0, nbytes - int(_FULL * sum(gpus.values()))) if cpus else 0
        return {
            i: -(-total * room // sum(group.values()))
            for group, total in ((gpus, nbytes - rest), (cpus, rest))
            for i, room in group.items()
        }

    def take(self, stages: Sequence[Passes]) -> bool:
        return all(self.devices[passes.piece.stage].takes(passes) for passes in stages)

    def forward(self, stages: Sequence[Passes], given: Mapping[Hashable, Tensor]) -> Passage:
        passage = Passage(dict(given))
        for passes in stages:
            inputs = [passage.tensors[port] for port in passes.inputs]
            frame, outputs = self.devices[passes.piece.stage].forward(passes, inputs)
            passage.tensors.update(zip(passes.outputs, outputs, strict=True))
            passage.frames.append((passes, frame))
        return passage

    def is_intact(self, passage: Passage | None) -> bool:
        return passage is not None and all(
            self.devices[passes.piece.stage].is_intact(frame) for passes, frame in passage.frames
        )

    def backward(self, passage: Passage, tangents: Mapping[Hashable, Tensor]) -> dict[Hashable, Tensor]:
        """What the stages return, by port."""
        found = dict(tangents)
        for passes, frame in reversed(passage.frames):
            inputs = [passage.tensors[port] for port in passes.inputs]
            late = [found[port] for port in passes.piece.tangents]
            outputs = self.devices[passes.piece.stage].backward(passes, frame, inputs, late)
            for port, term in zip(passes.returned, outputs, strict=True):
                found[port] = found[port] + term if port in found else term
        return found

    def close(self) -> None:
        for device in self.devices:
            device.session.close()
