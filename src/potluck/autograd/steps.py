"""`AdamW4bit`'s steps for the parameters of a wrapped model, taken on its device."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from potluck.autograd.device import Device
from potluck.autograd.watched import KEEPER
from potluck.devices.verdicts import FastPath, is_off
from potluck.errors import OutOfMemory
from potluck.optim.adamw import AdamW4bit
from potluck.optim.kernels.in_torch import TorchAdamW
from potluck.optim.kernels.vulkan import DTYPES, Groups, Places, VulkanAdamW
from potluck.optim.state import fitted, form_of
from potluck.training.planning.state import adamw4bit_bytes

if TYPE_CHECKING:
    from potluck.autograd.mirror import Mirror
    from potluck.autograd.mirrors import Mirrors


@dataclass(eq=False)
class _Stepping:
    """One optimizer's state on the device."""

    optimizer: weakref.ref[AdamW4bit]
    kernel: VulkanAdamW | TorchAdamW
    reserved: dict[Tensor, int] = field(default_factory=dict)  # The bytes of each parameter's state.
    mirrors: Sequence["Mirror"] = ()  # Those of the last step, and where they lie.
    places: Places = field(default_factory=dict)


class Steps:
    """The `Stepper` that `optim/adamw.py` describes, for one device."""

    def __init__(self, mirrors: "Mirrors", device: Device) -> None:
        self._mirrors, self._device = mirrors, device
        self._steppings: list[_Stepping] = []

    def step(self, optimizer: AdamW4bit, parameters: Sequence[Tensor], states: dict[Tensor, Any]) -> set[int]:
        if self._device.on_host or is_off(FastPath.OPTIMIZER, self._device.backend.id):
            return set()
        return self._mirrors.stages.use(lambda: self._step(optimizer, parameters, states))

    def _step(
        self, optimizer: AdamW4bit, parameters: Sequence[Tensor], states: dict[Tensor, Any]
    ) -> set[int]:
        own = [m for p in parameters if (m := vars(p)[KEEPER]).held and m.weight.dtype in DTYPES]
        mirrors = [m for m in own if m.gradient.present or m.gradient.on_host is not None]
        if mirrors:
            self._mirrors.send(mirrors)
            self._mirrors.before_change(self._mirrors, mirrors)
            if not (stepping := self._ready(optimizer, mirrors, states)):
                return set()
            scale = self._gather([mirror.gradient for mirror in mirrors])
            stepping.kernel.step(optimizer.param_groups, stepping.places, scale)
            self._mirrors.changed(mirrors)
        return {id(mirror.tensor) for mirror in own}

    def _ready(
        self, optimizer: AdamW4bit, mirrors: Sequence["Mirror"], states: dict[Tensor, Any]
    ) -> _Stepping | None:
        """None if the state does not fit on the device, so that the optimizer steps on the host."""
        if self._device.on_host:
            return None
        if mirrors != (stepping := self._of(optimizer)).mirrors:
            try:
                self._admit(stepping, mirrors, optimizer.param_groups, states)
            except OutOfMemory:
                if not self._device.may_stream:
                    raise
                self._mirrors.evict(self._device)
                return None
        return stepping

    def _gather(self, gradients: Sequence[Any]) -> float:
        """Have each whole gradient on the device, but for one factor of them all."""
        every = self._mirrors.gradients[self._device]
        if hosted := [gradient for gradient in gradients if gradient.on_host is not None]:
            every.fetch(hosted)
            every.send([(gradient, gradient.on_host) for gradient in hosted])
        factors = {gradient.factor if gradient.present else 1.0 for gradient in gradients}
        if len(factors) == 1 and None not in factors and not self._device.in_torch:
            return factors.pop()
        every.settle([gradient for gradient in gradients if gradient.present])
        return 1.0

    def _of(self, optimizer: AdamW4bit) -> _Stepping:
        for stepping in [each for each in self._steppings if each.optimizer() is None]:
            self._end(stepping)
        for stepping in self._steppings:
            if stepping.optimizer() is optimizer:
                return stepping
        kind = TorchAdamW if self._device.in_torch else VulkanAdamW
        self._steppings.append(_Stepping(weakref.ref(optimizer), kind(self._device.backend)))
        return self._steppings[-1]

    def _admit(
        self, stepping: _Stepping, mirrors: Sequence["Mirror"], groups: Groups, states: dict[Tensor, Any]
    ) -> None:
        self._mirrors.gradients[self._device].hold(mirror.gradient for mirror in mirrors)
        new = {m.tensor: adamw4bit_bytes([m.tensor]) for m in mirrors if m.tensor not in stepping.reserved}
        listed = enumerate((p, group["codes"]) for group in groups for p in group["params"])
        if given := {
            p: fitted(states[p], p, form_of(p, codes), position, copy=False)
            for position, (p, codes) in listed
            if p in new and states.get(p)
        }:
            given = stepping.kernel.download_state() | given
        self._device.reserve(sum(new.values()))
        self._device.optimizer_bytes += sum(new.values())
        stepping.reserved |= new
        if given:
            stepping.kernel.upload_state(given)
        for parameter in new:
            states.pop(parameter, None)
        places = {m.tensor: (m.held, m.gradient.held) for m in mirrors if m.held and m.gradient.held}
        stepping.mirrors, stepping.places = mirrors, places

    def give_back(self, optimizer: AdamW4bit) -> dict[Tensor, Any]:
        if not any(stepping.optimizer() is optimizer for stepping in self._steppings):
            return {}

        def work() -> dict[Tensor, Any]:
            states = (stepping := self._of(optimizer)).kernel.download_state()
            self._end(stepping)
            return states

        return self._mirrors.stages.use(work)

    def _end(self, stepping: _Stepping) -> None:
        self._steppings.remove(stepping)
        stepping.kernel.close()
        self._device.memory.reserved -= (nbytes := sum(stepping.reserved.values()))
        self._device.optimizer_bytes -= nbytes

    def close(self) -> None:
        for optimizer in [stepping.optimizer() for stepping in self._steppings]:
            if optimizer is not None:
                optimizer.take_back_state()
        for stepping in list(self._steppings):
            self._end(stepping)
