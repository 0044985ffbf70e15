"""Plan a layout, and where whole copies of the model do not fit, find the fastest layout that does."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import NamedTuple

from torch import nn

from potluck.devices.shares import divide
from potluck.distributed.process_group import ProcessGroup
from potluck.errors import CaptureError, Error, OutOfMemory
from potluck.training.labels import LabelLoss
from potluck.training.models import trainable
from potluck.training.parallel.batchnorm import batch_norms
from potluck.training.parallel.choice import grouped_layout
from potluck.training.parallel.data_parallel import with_sync_counted
from potluck.training.parallel.gradient_sync import sync_bytes
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.planning.crowding import rough_limits, with_rooms
from potluck.training.planning.host import check_workers
from potluck.training.planning.limits import gradient_bytes, weight_bytes
from potluck.training.planning.plan import TrainingPlan
from potluck.training.planning.workers import plan_worker
from potluck.training.stages.compiler import CannotBeCut
from potluck.training.stages.planner import StagePlanner
from potluck.training.stages.ranks import StageRanks
from potluck.training.task import TrainingTask

_HEADROOMS = (1.15, 1.5)  # What a replica is given, as a multiple of its weights and state, in each attempt.
_STATE = 1.3  # The gradients and AdamW4bit's state, as a multiple of the trained weights.

Groups = tuple[tuple[int, ...], ...]  # Each replica's devices, by their places in a list.


class Planned(NamedTuple):
    layout: WorkerLayout
    plan: TrainingPlan
    seconds: float  # Of a step, once the shares follow the workers' speeds.

    def __str__(self) -> str:
        streams = ", streaming from the host" * any(self.plan.streamed_bytes)
        return f"{','.join(self.layout.devices)}{streams} (about {self.seconds:.3g} s a step)"


def plan_layout(task: TrainingTask, layout: WorkerLayout) -> Planned:
    """The layout has its limits."""
    check_workers(task.model, layout)
    parts, plans = _parts(task, layout), {}
    own = []
    for worker, device in enumerate(layout.devices):
        sync = sync_bytes(trainable(task.model), layout, worker)
        if (
            alike := (device, layout.limits[worker], layout.stages_of(worker), parts[worker], sync)
        ) not in plans:
            plans[alike] = _plan_of(task, layout, worker)
        own.append(plans[alike])
    return _together(task, layout, own)


def _parts(task: TrainingTask, layout: WorkerLayout) -> list[int]:
    size, epochs = task.settings.batch_size, task.settings.epochs
    return divide(min(size, len(task.data) * epochs) if epochs else size, layout.speeds)


def _plan_of(
    task: TrainingTask, layout: WorkerLayout, worker: int, ranks: StageRanks | None = None
) -> TrainingPlan:
    if isinstance(task.loss_fn, LabelLoss):  # A plan guesses what a run must find out.
        task = replace(task, loss_fn=copy.copy(task.loss_fn))
    if len(layout.devices) > 1:
        task = with_rooms(with_sync_counted(task, layout, worker), layout, worker)
    samples = _parts(task, layout)[worker]
    if (stages := layout.stages_of(worker)) is None:
        return plan_worker(task, layout.devices[worker], layout.limits[worker], samples)
    with closing(StagePlanner(task, stages, ranks=ranks)) as planner:
        return planner.cut(samples)


def _together(task: TrainingTask, layout: WorkerLayout, plans: Sequence[TrainingPlan]) -> Planned:
    parts = _parts(task, layout)
    speed = sum(max(part, 1) / plan.seconds for part, plan in zip(parts, plans, strict=True) if plan.seconds)
    return Planned(layout, TrainingPlan.joined(plans), sum(parts) / speed if speed else 0.0)


def fastest_layout(
    task: TrainingTask, whole: WorkerLayout, say: Callable[[str], None], roughly: bool = False
) -> Planned | None:
    """`whole` has a copy of the model on each device, and stays if those fit. None if nothing does.

    Or, if another layout came closer than whole copies, that one's refusal is raised.
    With `roughly`, limits that were not given are guessed, and the layout's workers find them later.
    """
    rooms = rough_limits(whole)

    def planned(groups: Groups) -> Planned:
        def layout(limits: Sequence[int | None]) -> WorkerLayout:
            devices = [[whole.devices[i] for i in group] for group in groups]
            sizes = [[limits[i] for i in group] for group in groups]
            return grouped_layout(devices, sizes, None, [None] * len(groups))

        found = plan_layout(task, layout(rooms if roughly else whole.limits))
        return found._replace(layout=whole if len(groups) == len(rooms) else layout(whole.limits))

    found: list[Planned] = []
    refusals: list[Error] = []
    try:
        found.append(planned(tuple((i,) for i in range(len(rooms)))))
        if not any(found[0].plan.streamed_bytes):
            return found[0]
    except OutOfMemory as error:
        refusals.append(error)
    except CaptureError:
        return None
    for groups in _candidates(task.model, whole.devices, rooms):
        try:
            found.append(planned(groups))
        except (OutOfMemory, CaptureError, CannotBeCut) as error:
            refusals.append(error)
    if not found and None not in whole.limits:
        remedies = [getattr(error, "remedies", {}) for error in refusals]
        least = min(range(len(refusals)), key=lambda i: remedies[i].get("memory", math.inf))
        if least and "seq_len" not in remedies[0]:
            raise refusals[least]
    return _fastest(found, say)


def fastest_over_ranks(
    task: TrainingTask, whole: WorkerLayout, group: ProcessGroup, say: Callable[[str], None]
) -> Planned | None:
    """Likewise under torchrun, among replicas of equally many ranks. Each rank plans its own part."""
    found, size = [], group.size
    for count in (count for count in range(1, size + 1) if size % count == 0):
        if 1 < count < size and batch_norms(task.model):
            continue
        spans = [slice(first, first + count) for first in range(0, size, count)]
        devices, limits = [whole.devices[span] for span in spans], [whole.limits[span] for span in spans]
        layout = grouped_layout(devices, limits, None, [None] * len(spans))
        layout = replace(layout, spread=count > 1, launched=True)
        own, members = None, layout.ranks_of(worker := layout.worker_of(group.rank))
        ranks = StageRanks(group.subgroup(members) if count > 1 else None, members[0])
        with suppress(OutOfMemory, CaptureError, CannotBeCut), ranks.section():
            own = asdict(_plan_of(task, layout, worker, ranks))
        ranks.group.close(cleanly=True)
        if all(plans := [group.share(own, rank) for rank in layout.firsts]):
            found.append(_together(task, layout, [TrainingPlan(**plan) for plan in plans]))
            if count == 1 and not any(found[0].plan.streamed_bytes):
                return found[0]
    return _fastest(found, say)


def _fastest(found: Sequence[Planned], say: Callable[[str], None]) -> Planned | None:
    if not found:
        return None
    best, *others = sorted(found, key=lambda each: each.seconds)
    beside = f"The next best is {others[0]}." if others else "No other layout fits."
    say(f"Not every device holds the whole job, so the replicas are {best}. {beside}")
    return best


def _candidates(model: nn.Module, devices: Sequence[str], rooms: Sequence[int]) -> Iterator[Groups]:
    """Groups that are just large enough; one group of all; and whole copies on the GPUs, which can stream."""
    needed = weight_bytes(model) + _STATE * gradient_bytes(model)
    groupings = [each for headroom in _HEADROOMS for each in groupings_of(rooms, headroom * needed)]
    gpus = tuple((i,) for i, device in enumerate(devices) if device != "cpu")
    for groups in dict.fromkeys([*groupings, (tuple(range(len(rooms))),), gpus]):
        shares_norms = len(groups) > 1 and max(map(len, groups)) > 1 and batch_norms(model)
        if 0 < len(groups) < len(rooms) and not shares_norms:
            yield groups


def groupings_of(rooms: Sequence[int], needed: float) -> list[Groups]:
    """Groups that each have `needed`. The devices that are left over join the last group, or stay out.

    >>> groupings_of([40, 100, 40, 10], 60)
    [((1,), (0, 2)), ((1,), (0, 2, 3))]
    """
    groups: list[list[int]] = [[]]
    for device in sorted(range(len(rooms)), key=lambda device: -rooms[device]):
        groups[-1].append(device)
        if sum(rooms[member] for member in groups[-1]) >= needed:
            groups.append([])
    *full, left = groups
    options = [full, [*full[:-1], full[-1] + left]] if full else []
    return list(dict.fromkeys(tuple(tuple(sorted(group)) for group in option) for option in options))
