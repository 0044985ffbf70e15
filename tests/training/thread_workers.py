"""Workers as threads with real gloo between them: no process to start, and every replica open to view."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import torch
import torch.distributed as dist

from potluck.distributed.process_group import LinkError, ProcessGroup
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.loss import resolve_loss_fn
from potluck.training.models import own_model
from potluck.training.parallel import data_parallel
from potluck.training.parallel.data_parallel import train_worker
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.replicas.in_torch import CompiledInTorch
from potluck.training.settings import Settings
from potluck.training.task import TrainingTask

_MIRRORING = weakref.WeakKeyDictionary()  # By model: a replica whose device has the weights that it steps.


def _noting(model, *arguments, usual=data_parallel.open_replica, **options):
    if isinstance(replica := usual(model, *arguments, **options), CompiledInTorch):
        _MIRRORING[model] = weakref.proxy(replica)
    return replica


class Snapshots:
    def __init__(self, model):
        self.model, self.states, self.records = model, [], []

    def stop_requested(self):
        return False

    def report(self, record):
        if replica := _MIRRORING.get(self.model):
            replica.weights()  # This brings its model up to date.
        self.states.append({name: value.cpu().clone() for name, value in self.model.state_dict().items()})
        self.records.append(record)
        return False


def train_in_threads(model, data, loss_fn, shares, devices=None, nccl=False, **options):
    """Rank 0's model, outcome and records, having checked that all workers agree after every step.

    `shares` may be a count of workers, whose shares are then measured.
    """
    size = shares if isinstance(shares, int) else len(shares)
    layout = WorkerLayout(
        tuple(devices or ["cpu"] * size), None if isinstance(shares, int) else tuple(shares)
    )
    settings, store = Settings(**{"shuffle": False, **options}), dist.HashStore()
    checkpoints = settings.checkpoint_dir and Checkpoints(settings.checkpoint_dir)

    def work(rank):
        group, owned = ProcessGroup(rank, size), own_model(model, 0)
        group.connect(
            store, {"hostname": "127.0.0.1"}, 60, layout.devices[rank] if nccl else None, layout.lanes
        )
        try:
            latest = checkpoints and checkpoints.latest()
            caller = Snapshots(owned)
            task = TrainingTask(owned, data, resolve_loss_fn(owned, loss_fn), settings, checkpoints)
            ending = train_worker(task, layout, group, latest.state if latest else {}, caller)
            if ending.error:
                raise ending.error
            return caller, ending
        finally:
            group.close(cleanly=True)

    # Threads share Python's generator, so a trace would blame its model for another worker's reseeding.
    traces = any(device.startswith("vulkan") for device in layout.devices)
    unseen = mock.patch("potluck.compiler.trace.effects._host_randomness") if traces else nullcontext()
    with unseen, mock.patch.object(data_parallel, "open_replica", _noting), ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, rank) for rank in range(size)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, LinkError))
    (first, outcome), *others = (future.result() for future in futures)
    for caller, other in others:
        torch.testing.assert_close(caller.states, first.states, rtol=0, atol=0)
        assert other.progress.losses == outcome.progress.losses
    return first.model.cpu(), outcome, first.records
