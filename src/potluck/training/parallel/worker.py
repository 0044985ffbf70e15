"""What each of several worker processes runs: it joins the others, trains, and sends back the weights."""

import pickle
import signal
import sys
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from potluck.devices.eager import torch_device
from potluck.distributed.interrupts import Signalled, deferred_interrupt
from potluck.distributed.numerics import Numerics
from potluck.distributed.process_group import LinkError, ProcessGroup
from potluck.distributed.shared_pickle import unpack
from potluck.distributed.worker import Channel, failure_of
from potluck.models.pretrained import register_unpickled_models
from potluck.storage.encoding import to_bytes
from potluck.training.parallel.data_parallel import RunEnding, train_worker
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.parallel.loss_check import Probe, sample_loss
from potluck.training.records import StepRecord

_NEVER = 30 * 24 * 3600.0  # The caller watches for frozen workers, so collectives need not give up.


@dataclass(frozen=True)
class Orders:
    layout: WorkerLayout
    task: int  # a shared pickle's handle
    start: int  # the same, of a checkpoint's state or an empty one
    store: str  # the file through which the workers find each other
    cores: int  # the caller's threads, which the workers divide
    numerics: Numerics
    argv: list[str]
    lockstep: bool  # wait after each step until the caller's `on_step` has returned
    probe: Probe | None  # first show the caller the loss of this, which it compares with its own
    signals: tuple[signal.Signals, ...]  # that stop the run, and do not kill the worker

    def carry_out(self, group: ProcessGroup, channel: Channel) -> RunEnding:
        with deferred_interrupt(*self.signals) as signalled:
            return self._train(group, channel, signalled)

    def _train(self, group: ProcessGroup, channel: Channel, signalled: Signalled) -> RunEnding:
        layout, device = self.layout, torch_device(self.layout.devices[group.rank])
        self.numerics.apply(device)
        sys.argv[:] = self.argv
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if group.size > 1:
            # A file and loopback, since torch's TCPStore would listen on every interface.
            store, gpu = dist.FileStore(self.store, group.size), str(device) if layout.distinct_gpus else None
            group.connect(store, {"hostname": "127.0.0.1"}, _NEVER, gpu, layout.lanes)
        task, caller = unpack(self.task), _DistantCaller(channel, group.rank, self.lockstep, signalled)
        register_unpickled_models()
        if self.probe:
            torch.set_num_threads(self.cores)  # The others wait meanwhile.
            with group.excuse():
                loss = sample_loss(task, self.probe) if group.rank == 0 else None
            channel.ask("sample", loss)
        torch.set_num_threads(layout.threads(self.cores)[group.rank])
        ending = train_worker(task, layout, group, unpack(self.start), caller, channel.ready, group.rank == 0)
        failures = group.collect(pickle.dumps(ending.error and failure_of(ending.error)))
        for rank, failure in enumerate(map(pickle.loads, failures)):
            if failure and failure.ours is not LinkError:  # That one only says that another worker failed.
                channel.send("ended by", (rank, failure))
        for number in filter(None, group.collect(signalled.number)):
            channel.send("signal", number)
        group.excused = True
        best = ending.progress.best
        if group.rank == 0 and not ending.left_out:
            weights = best.weights if best else task.base.without_unchanged(task.model.state_dict())
            for name, value in weights.items():
                if isinstance(value, torch.Tensor):
                    channel.send("tensor", (name, to_bytes(value)))
                else:  # from a module's get_extra_state
                    channel.send("extra", (name, pickle.dumps(value)))
        ending.progress.best = best and replace(best, weights={})
        return replace(ending, error=None)


@dataclass(frozen=True)
class _DistantCaller:
    channel: Channel
    rank: int
    lockstep: bool
    signalled: Signalled

    def stop_requested(self) -> bool:
        return self.channel.stop_requested or self.signalled.is_set()

    def report(self, record: StepRecord) -> bool:
        if self.lockstep:
            return self.channel.ask("record", record)
        if self.rank == 0:
            self.channel.post("record", record)
        return False
