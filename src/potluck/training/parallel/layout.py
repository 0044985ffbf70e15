"""Who does what: the workers' devices and threads, and the owner of each parameter, which updates it."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

# Until it is measured, a GPU is taken to be this many times as fast as a CPU worker.
_GPU_SPEED = 16.0


@dataclass(frozen=True)
class Stages:
    """The devices of one worker whose replica is cut into stages, from the model's first layers on."""

    devices: tuple[str, ...]
    limits: tuple[int | None, ...]
    speeds: tuple[float, ...] | None = None  # None: measure them

    @property
    def id(self) -> str:
        return "+".join(self.devices)


@dataclass(frozen=True)
class WorkerLayout:
    devices: tuple[str, ...]  # each worker's, or the `id` of its stages
    shares: tuple[float, ...] | None = None  # None: measure them
    optional: bool = False  # a device that slows the run may be left out
    limits: tuple[int | None, ...] = ()  # each worker's bytes, where memory= has been read for these devices
    stages: tuple[Stages | None, ...] = ()  # each worker's, if any has some
    spread: bool = False  # each stage has a process of its own, so that a worker may be several ranks
    launched: bool = False  # by torchrun, so that one id may be another card in each process

    @property
    def is_one_pipeline(self) -> bool:
        """Its processes are the stages of a lone worker, so they have no gradients to add up."""
        return self.spread and len(self.devices) == 1

    def ranks_of(self, worker: int) -> range:
        """The worker's processes.

        >>> WorkerLayout(("cpu", "cpu+cpu", "cpu"), spread=True).ranks_of(1)
        range(1, 3)
        """
        counts = [1 + self.spread * device.count("+") for device in self.devices]
        return range(sum(counts[:worker]), sum(counts[: worker + 1]))

    @cached_property
    def firsts(self) -> list[int]:
        """The first rank of each worker, which speaks for it."""
        return [self.ranks_of(worker)[0] for worker in range(len(self.devices))]

    def worker_of(self, rank: int) -> int:
        return bisect_right(self.firsts, rank) - 1

    def stages_of(self, worker: int) -> Stages | None:
        return self.stages[worker] if self.stages else None

    def limits_of(self, worker: int) -> list[tuple[str, int | None]]:
        """Each of the worker's devices, with the limit that it was given."""
        stages = self.stages_of(worker) or Stages((self.devices[worker],), (self.limits[worker],))
        return list(zip(stages.devices, stages.limits, strict=True))

    @property
    def speeds(self) -> tuple[float, ...]:
        """The shares, or a first guess at them."""
        return self.shares or tuple(
            sum(1.0 if device == "cpu" else _GPU_SPEED for device in own.split("+")) for own in self.devices
        )

    @property
    def distinct_gpus(self) -> bool:
        """Whether NCCL can serve, which takes only CUDA devices, and one worker on each."""
        cards = {device for device in self.devices if device.startswith("cuda") and "+" not in device}
        return len(cards) == len(self.devices)

    @property
    def lanes(self) -> int:
        """Parallel connections between two workers. Each keeps a core busy, which only GPU runs can spare."""
        return 1 if all(device == "cpu" for device in self.devices) else 4

    def keeping(self, ranks: Sequence[int]) -> "WorkerLayout":
        shares = self.shares and tuple(self.shares[rank] for rank in ranks)
        devices = tuple(self.devices[rank] for rank in ranks)
        limits = self.limits and tuple(self.limits[rank] for rank in ranks)
        stages = self.stages and tuple(self.stages[rank] for rank in ranks)
        shares = shares if shares and any(shares) else None
        return replace(self, devices=devices, shares=shares, limits=limits, stages=stages)

    def left_of(self, worker: int, lost: str) -> "WorkerLayout | None":
        """That worker alone, on the devices that remain without `lost`, which is an id or a kind.

        >>> stages = Stages(("cuda:0", "vulkan:1", "cuda:1"), (1, 2, 3))
        >>> left = WorkerLayout((stages.id,), stages=(stages,)).left_of(0, "cuda")
        >>> left.devices, left.limits
        (('vulkan:1',), (2,))
        """
        if (stages := self.stages_of(worker)) is None:
            return None
        kept = [
            i for i, device in enumerate(stages.devices) if lost not in (device, device.partition(":")[0])
        ]
        if len(kept) in (0, len(stages.devices)):
            return None
        devices, limits = (*(stages.devices[i] for i in kept),), (*(stages.limits[i] for i in kept),)
        if len(kept) == 1:
            return WorkerLayout(devices, limits=limits)
        left = Stages(devices, limits, stages.speeds and tuple(stages.speeds[i] for i in kept))
        return WorkerLayout((left.id,), limits=(None,), stages=(left,))

    def threads(self, cores: int) -> list[int]:
        """Each worker's threads. CPU workers divide the cores, less one to drive each GPU.

        >>> WorkerLayout(("cuda:0", "cpu", "cpu")).threads(8)
        [1, 4, 3]
        """
        cpus = [rank for rank, device in enumerate(self.devices) if "cpu" in device.split("+")]
        takers = cpus or list(range(len(self.devices)))
        each, extra = divmod(max(0, cores - (len(self.devices) - len(takers))), len(takers))
        counts = {rank: each + (place < extra) for place, rank in enumerate(takers)}
        return [max(1, counts.get(rank, 1)) for rank in range(len(self.devices))]


def assign_owners(sizes: Sequence[int], speeds: Sequence[float]) -> list[int]:
    """The worker that updates each tensor: largest first, each to whoever would finish it soonest.

    >>> assign_owners([10, 6, 3, 1], [1, 1])
    [0, 1, 1, 1]
    """
    able = [rank for rank, speed in enumerate(speeds) if speed > 0]
    loads, owners = [0] * len(speeds), [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = min(able, key=lambda rank: (loads[rank] + sizes[index]) / speeds[rank])
        loads[owners[index]] += sizes[index]
    return owners


def plan_buckets(sizes: Sequence[int], kinds: Sequence[Hashable], limit: int) -> list[list[int]]:
    """Tensors that travel together, in the order in which a backward pass usually completes them.

    A bucket holds one kind (owner and dtype). A tensor of `limit` bytes goes alone, and needs no copy.

    >>> plan_buckets([1, 9, 1, 1], "aaba", limit=4)
    [[2], [1], [3, 0]]
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index in reversed(range(len(sizes))):
        if sizes[index] >= limit:
            buckets.append([index])
            continue
        members, held = filling.pop(kinds[index], ([], 0))
        if not members:
            buckets.append(members)
        members.append(index)
        if held + sizes[index] < 2 * limit:
            filling[kinds[index]] = (members, held + sizes[index])
    return sorted(buckets, key=lambda members: -members[-1])
