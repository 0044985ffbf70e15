"""Joining a job that torchrun started. Each of its processes is one worker, or one stage of a worker."""

import ipaddress
import os
import socket
import time
import uuid
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from potluck.devices.eager import torch_device
from potluck.devices.listing import DeviceRequest, resolve_devices
from potluck.devices.replicas import is_nested, replica_devices
from potluck.devices.shares import check_shares
from potluck.devices.sizes import memory_limits
from potluck.distributed.process_group import ProcessGroup
from potluck.errors import Error
from potluck.training.checkpoint.base import digests_of, from_files
from potluck.training.checkpoint.progress import Progress
from potluck.training.console import Console
from potluck.training.models import frozen_weights, load_weights, without_same
from potluck.training.observer import Observer
from potluck.training.parallel.choice import choose_devices, is_auto, is_count, replica_layout
from potluck.training.parallel.data_parallel import RunEnding, last_saved
from potluck.training.parallel.inline import run_inline
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.planning.crowding import is_crowded
from potluck.training.randomness import preserved_randomness
from potluck.training.task import MismatchError, TrainingTask, describe_weights, differences

_JOIN_SECONDS = 1800.0  # machines may take very different times to prepare their data


def under_torchrun() -> bool:
    return all(
        name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    )


def run_under_torchrun(
    task: TrainingTask,
    devices: DeviceRequest,
    shares: Any,
    observer: Observer,
    timeout: float,
    replicas: Any = None,
) -> tuple[RunEnding, int]:
    """How the run ended, and the step that it began from. Every process ends with the trained model."""
    group = ProcessGroup(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    observer.speaks_for_all = False  # Each process has a caller of its own.
    if group.rank > 0:
        observer.console = Console(False)
    layout, store, gpu = _joined(task, devices, replicas, shares, group)
    with ExitStack() as stack:
        stack.push(lambda failed, *_: group.close(cleanly=failed is None))
        if group.rank == 0 and task.checkpoints is not None:
            stack.enter_context(task.checkpoints.claimed())
        if group.size > 1 or gpu:
            group.connect(store, _interface(store, group), min(timeout, 1e6), gpu, layout.lanes)
        start = _common_start(task, group)
        if replicas is None and group.size > 1 and not layout.shares:
            say = observer.console.say if group.rank else observer.console.announce
            layout = _that_fits(task, layout, group, say)
        first = Progress.of(start).step
        if first:
            observer.console.say(f"Resuming from step {first}.")
        with observer.catching():
            return run_inline(task, layout, group, start, observer), first
        group.close(cleanly=False)
        return last_saved(task, task.checkpoints), first


def _joined(
    task: TrainingTask, devices: DeviceRequest, replicas: Any, shares: Any, group: ProcessGroup
) -> tuple[WorkerLayout, dist.Store, str | None]:
    """The job's layout, its store, and this process's GPU if NCCL can serve."""
    own = None if replicas is None else _own_replicas(replicas, shares, task, group)
    spread = own if own and own.spread else None
    device = "" if spread else own.devices[0] if own else _own_device(devices, task, group)
    given = not (is_auto(shares) or spread or (own and is_nested(shares)))
    explicit = check_shares(shares, group.size) if given else None
    store = _fresh_store(group)
    on_cuda = torch_device(device).type == "cuda"
    card = str(torch.cuda.get_device_properties(device).uuid) if on_cuda else ""
    cut = f"{','.join(spread.devices)} with shares={spread.shares or 'auto'}" if spread else ""
    store.set(f"device/{group.rank}", f"{device}|{card}|{cut}")
    ids, cards, cuts = zip(
        *(store.get(f"device/{rank}").decode().split("|") for rank in range(group.size)), strict=True
    )
    if other := next((rank for rank, theirs in enumerate(cuts) if theirs != cuts[0]), 0):
        raise MismatchError(
            f"Rank 0 runs {cuts[0] or ids[0]}, and rank {other} runs {cuts[other] or ids[other]}. Where a "
            "replica has several processes, give all the same replicas and shares."
        )
    layout = replace(spread or WorkerLayout(ids, explicit), launched=True)
    if own and not spread:  # A worker reads only its own entries.
        layout = replace(layout, limits=own.limits * group.size, stages=own.stages * group.size)
    return layout, store, device if all(cards) and len(set(cards)) == group.size else None


def _that_fits(
    task: TrainingTask, whole: WorkerLayout, group: ProcessGroup, say: Callable[[str], None]
) -> WorkerLayout:
    """Where no layout fits, the workers' own plans say what is missing."""
    whole = replace(whole, limits=tuple(memory_limits(task.settings.memory, group.size)))
    if not any(crowded for (crowded,) in group.gather([is_crowded(task, whole.keeping([group.rank]))])):
        return whole
    from potluck.training.stages.choice import fastest_over_ranks  # Importing the compiler takes seconds.

    with torch.enable_grad(), preserved_randomness():
        planned = fastest_over_ranks(task, whole, group, say)
    return planned.layout if planned else whole


def _own_replicas(replicas: Any, shares: Any, task: TrainingTask, group: ProcessGroup) -> WorkerLayout:
    """All of them if each process has one stage, and otherwise this process's."""
    groups, here = replica_devices(replicas, here=False), int(os.environ.get("LOCAL_WORLD_SIZE", group.size))
    every, memory = [device for own in groups for device in own], task.settings.memory
    if len(groups) < len(every) == group.size:
        resolve_devices([every[group.rank]])
        return replace(replica_layout(groups, shares, memory, here=False), spread=True)
    if len(groups) not in (here, group.size):
        raise ValueError(
            f"replicas has {len(every)} devices in {len(groups)} lists, but torchrun started {here} here and "
            f"{group.size} in all. Name a device for each process of the job, or a list for each."
        )
    index = int(os.environ["LOCAL_RANK"]) if len(groups) == here else group.rank
    resolve_devices(groups[index])
    return replica_layout(groups, shares if is_nested(shares) else "auto", memory, here=False).keeping(
        [index]
    )


def _own_device(request: DeviceRequest, task: TrainingTask, group: ProcessGroup) -> str:
    local, here = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", group.size))
    devices = choose_devices(request, lambda _: None, task.model)
    if is_auto(request) or is_count(request) or len(set(devices)) == 1 or len(devices) == here:
        return devices[local % len(devices)]
    if len(devices) == group.size:
        return devices[group.rank]
    raise ValueError(
        f"devices names {len(devices)}, but torchrun started {here} here and {group.size} in all. "
        'Name one for each, or give "auto".'
    )


def _fresh_store(group: ProcessGroup) -> dist.Store:
    """torchrun's store, under a prefix that no earlier call or restart has used.

    The store outlives restarts, and machines count restarts differently. So the prefix is a random word
    of rank 0's. Each other worker asks for it under a new random key, which no stale answer can have, and
    rank 0 answers whatever keys it finds until all have heard.
    """
    limit = timedelta(seconds=_JOIN_SECONDS)
    try:
        shared = dist.PrefixStore("potluck", next(dist.rendezvous("env://", timeout=limit))[0])
        word = uuid.uuid4().hex
        if group.rank > 0:
            shared.set(f"asks/{group.rank}", word)
            word = shared.get(f"answer/{word}").decode()
            shared.add(f"heard/{word}", 1)
        deadline = time.monotonic() + _JOIN_SECONDS
        while group.rank == 0 and shared.add(f"heard/{word}", 0) < group.size - 1:
            if time.monotonic() > deadline:
                raise TimeoutError(f"not all came in {_JOIN_SECONDS:g} s")
            for rank in range(1, group.size):
                shared.set(f"answer/{shared.get(f'asks/{rank}').decode()}", word)
            time.sleep(0.01)
    except (RuntimeError, TimeoutError) as error:
        raise Error(f"torchrun's workers did not meet: {error}. Each must call potluck.train.") from error
    return dist.PrefixStore(word, shared)


def _interface(store: dist.Store, group: ProcessGroup) -> dict[str, str]:
    """Where gloo listens. Its default, the host name's address, is often one that others cannot reach."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", 0)) == group.size:
        return {"hostname": "127.0.0.1"}
    family, kind, _, _, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(master)  # picks a route, and sends nothing
        own = probe.getsockname()[0]
    store.set(f"master/{group.rank}", str(master[0]))
    if name := os.environ.get("GLOO_SOCKET_IFNAME"):
        return {"interface": name.split(",")[0]}
    if ipaddress.ip_address(own).is_loopback:  # The master knows its own name as loopback; the others do not.
        seen = (store.get(f"master/{rank}").decode() for rank in range(group.size))
        own = next((address for address in seen if not ipaddress.ip_address(address).is_loopback), own)
    return {"hostname": own}


def _common_start(task: TrainingTask, group: ProcessGroup) -> dict[str, Any]:
    """Give every worker the newest checkpoint that any machine has, or else rank 0's weights."""
    settings = task.settings
    ours = task.identity | {
        "steps": settings.steps,
        "epochs": settings.epochs,
        "eval_every": settings.eval_every,
        "eval_data's lengths": [len(data) for data in settings.eval_sets.values()],
        "patience": settings.patience,
        "metrics": settings.metrics is not None,
        "checkpoint_every": settings.checkpoint_every,
        "saving": task.checkpoints is not None,
    }
    if found := differences(group.share(ours, 0), ours):
        raise MismatchError(
            f"Rank 0 runs another job than rank {group.rank}: {'; '.join(found)}. Give every process the "
            "same arguments and the whole data set; potluck divides it."
        )
    _agree_on_base(task, group)
    newest = max(task.checkpoints.steps(), default=0) if task.checkpoints else 0
    steps = [row[0] for row in group.gather([newest])]
    if task.checkpoints is None or not any(steps):
        frozen = frozen_weights(task.model)
        own = {name: value for name, value in task.model.state_dict().items() if name not in frozen}
        weights = _shared_weights(task.model, own, group, 0)
        if group.rank > 0:
            load_weights(task.model, weights)
        return {}
    holder = steps.index(max(steps))
    checkpoint = task.checkpoints.latest() if group.rank == holder else None
    state = checkpoint and checkpoint.state
    if not group.share(isinstance(state, dict) and state.get("identity") == task.identity, holder):
        return task.checked(group.share(state, holder))
    own = without_same(task.model, state.pop("model")) if state else {}
    weights = _shared_weights(task.model, own, group, holder)
    return task.checked(group.share(state, holder) | {"model": weights})


def _shared_weights(
    model: nn.Module, own: dict[str, Any], group: ProcessGroup, source: int
) -> dict[str, Any]:
    """`source`'s weights. Each trained one goes straight into the model, so that none holds them twice."""
    trained = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    weights: dict[str, Any] = {}
    for name in group.share(list(own), source):
        weights |= group.share({name: own.get(name)}, source)
        if name in trained and group.rank != source:
            weights[name] = trained[name].detach().copy_(weights[name])
    return weights


def _agree_on_base(task: TrainingTask, group: ProcessGroup) -> None:
    """Frozen weights are compared by their digests. Only ones that each process drew for itself are sent."""
    frozen = frozen_weights(task.model)
    if not frozen or group.size == 1:
        return
    own = digests_of(task.model, frozen), from_files(task.model)
    digests, files = zip(*(group.share(own, rank) for rank in range(group.size)), strict=True)
    stored, differing = set().union(*files), set()
    for rank, theirs in enumerate(digests):
        other = [name for name in frozen if theirs[name] != digests[0][name]]
        if loaded := [name for name in other if name in stored]:
            raise MismatchError(
                f"Rank {rank} has another base than rank 0: {describe_weights(loaded)}. Give every process "
                "the same model's files, loaded in the same way."
            )
        differing.update(other)
    if names := sorted(differing):
        warnings.warn(
            f"Between the processes, {describe_weights(names)}, so all take rank 0's. Give a function that "
            "builds the model, or seed torch before building it.",
            stacklevel=2,
        )
        for name in names:
            frozen[name].detach().copy_(group.share({name: frozen[name]}, 0)[name])
