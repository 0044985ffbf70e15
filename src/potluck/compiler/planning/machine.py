"""The workers that a graph may be placed on, and what the passes know about each."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from potluck.backends.interface import Backend
from potluck.backends.rates import NOMINAL, Rates, rates_of
from potluck.backends.registry import open_backend
from potluck.devices.capacities import capacities
from potluck.ir.builder import signature
from potluck.ir.ops import Block, Op
from potluck.system.host import total_memory

_REMEMBERED = 20_000  # Answers of `supports`.


class Machine:
    """The devices asked for, then the CPU if it is not among them: it runs what the others cannot."""

    def __init__(self, devices: Sequence[str], limits: Sequence[int | None]) -> None:
        self.asked = len(devices)
        self.ids = [*devices] if "cpu" in devices else [*devices, "cpu"]
        self.fallback = self.ids.index("cpu")
        self.backends: list[Backend] = []
        self._supported: dict[Any, bool] = {}
        try:
            self.backends.extend(map(open_backend, self.ids))
            self.limits = [*capacities(devices, limits), total_memory()][: len(self.ids)]
        except BaseException:
            self.close()
            raise

    @cached_property
    def measured(self) -> list[Rates]:
        by_id = {backend.id: backend for backend in self.backends}
        rates = {device: rates_of(backend) for device, backend in by_id.items()}
        return [rates[device] for device in self.ids]

    @property
    def rates(self) -> list[Rates]:
        """What decisions go by. Devices that are all alike need no measuring."""
        return [NOMINAL] * len(self.ids) if len(set(self.ids[: self.asked])) == 1 else self.measured

    def supports(self, op: Op, device: int) -> bool:
        """A graph keeps its blocks only if its one device supports all that is in them."""
        if type(op.target) is Block or self.ids[device] == "cpu":
            return True
        if (known := self._supported.get(key := (self.ids[device], signature(op)))) is None:
            if len(self._supported) > _REMEMBERED:
                self._supported.clear()
            known = self._supported[key] = self.backends[device].supports(op)
        return known

    def runs(self, op: Op, device: int) -> int:
        """Where an operation that is meant for a device runs."""
        return device if self.supports(op, device) else self.fallback

    def all_support(self, op: Op) -> bool:
        return all(self.supports(op, device) for device in range(self.asked))

    def close(self) -> None:
        for backend in self.backends:
            backend.close()
