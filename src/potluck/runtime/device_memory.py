"""What is on the devices: weights, caches, an arena that all shapes share, and the bound schedules."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch

from potluck.backends.allocate import Spot, allocate
from potluck.backends.interface import Backend, Region, Temporary
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Memory, Schedule
from potluck.ir.graph import Source, Weight
from potluck.ir.ops import Value
from potluck.runtime.executor import Step, as_one, send

_IN_FLIGHT = 64 << 20  # Bytes of weights that the host holds while their uploads finish.


class DeviceMemory:
    """One device's memory."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.regions: dict[Weight, Region] = {}
        self.arena: list[Any] = []
        self.arena_sizes: list[int] = []
        self._blocks: list[tuple[Any, int, list[Weight]]] = []

    def bytes_with(self, needs: Sequence[Memory]) -> int:
        """What the device would hold after `take(needs)`, at the peak of any of them."""
        missing = {w: size for need in needs for w, size in need.weights.items() if w not in self.regions}
        held = sum(size for _, size, _ in self._blocks) + sum(missing.values())
        return held + sum(self.grown(needs)) + max(need.private for need in needs)

    def grown(self, needs: Sequence[Memory]) -> list[int]:
        return list(map(max, zip_longest(self.arena_sizes, *(need.blocks for need in needs), fillvalue=0)))

    def take(self, needs: Sequence[Memory]) -> None:
        if (sizes := self.grown(needs)) != self.arena_sizes:
            self.drop_arena()
            self.arena.extend(self.backend.allocate(max(size, 1)) for size in sizes)
            self.arena_sizes = sizes
        missing = {w: size for need in needs for w, size in need.weights.items() if w not in self.regions}
        for caches in (False, True):  # Apart, since caches come and go.
            group = [weight for weight in missing if weight.is_cache == caches]
            lives = [Temporary(missing[weight], 0, 0) for weight in group]
            spots, sizes = allocate(lives, self.backend.alignment, self.backend.largest_block)
            for i, size in enumerate(sizes):
                block = self.backend.allocate(max(size, 1))
                regions = {
                    w: Region(block, s.offset, s.nbytes)
                    for w, s in zip(group, spots, strict=True)
                    if s.block == i
                }
                try:
                    self.upload(regions.items())
                except BaseException:
                    self.backend.free(block)
                    raise
                self._blocks.append((block, size, list(regions)))
                self.regions |= regions

    def upload(self, regions: Iterable[tuple[Weight, Region]]) -> None:
        queued = 0
        for weight, region in regions:
            send(self.backend, region, weight.load())
            if (queued := queued + region.nbytes) > _IN_FLIGHT:
                self.backend.synchronize()
                queued = 0
        self.backend.synchronize()

    def drop_arena(self) -> None:
        self.arena_sizes = []
        while self.arena:
            self.backend.free(self.arena.pop())

    def keep_only(self, weights: Collection[Weight]) -> None:
        """Free the blocks that hold none of these."""
        for entry in [entry for entry in self._blocks if not any(weight in weights for weight in entry[2])]:
            self._blocks = [other for other in self._blocks if other is not entry]
            for weight in entry[2]:
                del self.regions[weight]
            self.backend.free(entry[0])


class Residence:
    """Keeps recently used schedules ready to run, within the memory limits."""

    def __init__(self, machine: Machine, most: int) -> None:
        self._machine = machine
        self._most = most
        self._holdings = [DeviceMemory(backend) for backend in machine.backends]
        self._bound: OrderedDict[Schedule, list[Step]] = OrderedDict()
        self._versions: dict[Source, int] = {}

    def homes(self) -> dict[Weight, list[int]]:
        homes: dict[Weight, list[int]] = {}
        for device, holdings in enumerate(self._holdings):
            for weight in holdings.regions:
                if not weight.is_cache:
                    homes.setdefault(weight, []).append(device)
        return homes

    def adopt(self, device: int, regions: Mapping[Weight, Region]) -> None:
        """Let caches lie in memory that the caller owns. They are never zeroed or freed here."""
        self._holdings[device].regions |= regions

    def reserve(self, *schedules: Schedule) -> list[list[Step]]:
        """Make these ready together. That may undo earlier reservations, and lose their caches."""
        if not all(schedule in self._bound for schedule in schedules):
            self._admit(schedules)
        for schedule in schedules:
            self._bound.move_to_end(schedule)
        return [self._bound[schedule] for schedule in schedules]

    def refresh(self) -> None:
        """Upload again the weights that were changed in place, as by `load_state_dict`."""
        if stale := {
            source for source, version in self._versions.items() if source.tensor._version != version
        }:
            for holdings in self._holdings:
                holdings.upload(item for item in holdings.regions.items() if item[0].source in stale)
            self._versions |= {source: source.tensor._version for source in stale}

    def _admit(self, schedules: Sequence[Schedule]) -> None:
        self.refresh()
        others = [schedule for schedule in self._bound if schedule not in schedules]
        self._unbind(others[: max(0, len(others) + len(schedules) - self._most)])
        for device, (holdings, limit) in enumerate(zip(self._holdings, self._machine.limits, strict=True)):

            def needs(device: int = device) -> list[Memory]:
                return [schedule.memory[device] for schedule in {*self._bound, *schedules}]

            holdings.keep_only({weight for need in needs() for weight in need.weights})
            if holdings.bytes_with(needs()) > limit:
                self._unbind(list(self._bound))
                holdings.drop_arena()
                holdings.keep_only({weight for need in needs() for weight in need.weights})
            if holdings.bytes_with(needs()) > limit:
                holdings.keep_only(())
        # Only now, so that weights which move are never in two places.
        for device, holdings in enumerate(self._holdings):
            wanted = [schedule.memory[device] for schedule in schedules]
            if holdings.grown(wanted) != holdings.arena_sizes:
                self._unbind(list(self._bound))
        for device, holdings in enumerate(self._holdings):
            holdings.take([schedule.memory[device] for schedule in schedules])
        sources = {weight.source for holdings in self._holdings for weight in holdings.regions}
        self._versions = {
            source: source.tensor._version
            for source in sources
            if isinstance(source, Source) and not source.read and not torch.is_inference(source.tensor)
        }
        for schedule in schedules:
            if schedule not in self._bound:
                self._bound[schedule] = self._bind(schedule)

    def _bind(self, schedule: Schedule) -> list[Step]:
        def region(device: int, spot: Spot) -> Region:
            return Region(self._holdings[device].arena[spot.block], spot.offset, spot.nbytes)

        regions: list[dict[Value, Region]] = [
            {value: region(device, spot) for value, spot in memory.spots.items()}
            | {value: self._holdings[device].regions[weight] for value, weight in memory.stored.items()}
            for device, memory in enumerate(schedule.memory)
        ]
        last = {
            (v, run.device): run for run in schedule.runs for v in (*run.split.inputs, *run.split.outputs)
        }
        makers = {value: i for i, run in enumerate(schedule.runs) for value in run.downloads}
        by_host = {
            value for run in schedule.runs for value in run.uploads if (value, run) not in schedule.direct
        }
        by_host.update(schedule.graph.outputs)
        steps: list[Step] = []
        try:
            for run in schedule.runs:
                memory, backend = schedule.memory[run.device], self._machine.backends[run.device]
                own = {value: regions[run.device][value] for value in (*run.split.inputs, *run.split.outputs)}
                scratch = [region(run.device, spot) for spot in memory.scratch[run]]
                replay = backend.bind(schedule.lowerings[run], own, scratch)
                uploads = [(v, own[v]) for v in run.uploads if (v, run) not in schedule.direct]
                downloads = [(v, regions[run.device][v]) for v in run.downloads if v in by_host]
                pulls = {v: steps[makers[v]] for v in run.uploads if (v, run) in schedule.direct}
                dead = [
                    own[value] for value in own if value in memory.spots and last[value, run.device] is run
                ]
                sources = {step.backend for step in pulls.values()}
                steps.append(Step(run.device, backend, uploads, replay, downloads, dead, sources))
                for value, step in pulls.items():
                    replay.pull(value, own[value], step.replay, regions[step.device][value])
        except BaseException:
            for step in steps:
                step.replay.close()
            raise
        return as_one(steps) if schedule.joined else steps

    def _unbind(self, schedules: Iterable[Schedule]) -> None:
        for schedule in schedules:
            for step in self._bound.pop(schedule):
                step.replay.close()

    def close(self) -> None:
        self._unbind(list(self._bound))
        for holdings in self._holdings:
            holdings.drop_arena()
            holdings.keep_only(())
        self._versions.clear()
