"""`potluck.schedule` and `potluck.shard`: check the options, and make a `Program`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from potluck.checks.first_use import check_devices
from potluck.compiler.inference import Compiler
from potluck.compiler.planning.layouts import WholeOperations
from potluck.compiler.planning.machine import Machine
from potluck.compiler.sharding.replicas import Replicas
from potluck.devices.listing import DeviceRequest, resolve_devices
from potluck.inference import options
from potluck.inference.batch_dims import check_batch_dims
from potluck.inference.options import Limit
from potluck.inference.program import Program
from potluck.inference.stored_weights import sources_for
from potluck.runtime.session import Session
from potluck.weights.dtypes import check_dtype
from potluck.weights.sources import WeightFiles


def schedule(
    model: Callable[..., Any],
    devices: DeviceRequest = "auto",
    *,
    memory: Limit | Sequence[Limit] = None,
    placement: Mapping[str, int | str] | None = None,
    parallel: bool = True,
    dtype: torch.dtype | str | None = None,
    weights: WeightFiles | None = None,
    max_batch: int | None = None,
    max_length: int | None = None,
) -> Program:
    """Run a module, or a function of tensors, with whole operations placed on devices.

    `memory` limits each device, and `placement` pins submodules to positions among the devices. `dtype`
    casts weights and floating-point inputs. `weights` names safetensors, for a model on the meta device.
    `max_batch` and `max_length` bound `generate` and size its cache.

    >>> with schedule(lambda a, b: a + b, devices="cpu") as program:
    ...     program(torch.ones(2), torch.ones(2))
    tensor([2., 2.])
    """
    options.check_model(model, max_batch, max_length)
    if not isinstance(parallel, bool):
        raise TypeError(f"parallel must be True or False, not {parallel!r}.")
    ids, cast = resolve_devices(devices, vulkan=True), check_dtype(dtype)
    limits = options.memory_limits(memory, len(ids))
    layout = WholeOperations(options.check_placement(placement, model, ids), parallel)
    sources = sources_for(model, weights, cast)
    check_devices(ids)
    machine = Machine(ids, limits)
    return Program(
        model, Compiler(machine, layout, sources, cast), Session(machine), "auto", max_batch, max_length
    )


def shard(
    model: Callable[..., Any],
    replicas: str | Sequence[DeviceRequest] = "auto",
    *,
    shares: str | Sequence[Any] = "auto",
    memory: Limit | Sequence[Any] = None,
    batch_shares: str | Sequence[float] = "auto",
    batch_dims: Any = "auto",
    devices: DeviceRequest = "auto",
    dtype: torch.dtype | str | None = None,
    weights: WeightFiles | None = None,
    max_batch: int | None = None,
    max_length: int | None = None,
) -> Program:
    """Divide each large weight over a replica's devices, and the batch over the replicas.

    Flat `shares` and `memory` apply within every replica, and nested ones go as `replicas` does.
    `replicas="auto"` forms the smallest groups of `devices` that hold the model. `batch_dims` names each
    argument's batch axis, as `torch.vmap`'s `in_dims` does. The rest is as for `schedule`.

    >>> layer = torch.nn.Linear(256, 4096, bias=False)
    >>> with shard(layer, replicas=[["cpu", "cpu"]], shares=[3, 1]) as program:
    ...     program.plan(torch.ones(16, 256)).weight_bytes
    [3145728, 1048576]
    """
    options.check_model(model, max_batch, max_length)
    check_batch_dims(batch_dims)
    cast = check_dtype(dtype)
    groups, limits = options.replica_groups(replicas, devices, memory, options.stored_bytes(model, cast))
    ids = [device for group in groups for device in group]
    positions = iter(range(len(ids)))
    layout = Replicas(
        [[next(positions) for _ in group] for group in groups],
        [
            options.shares_or_auto(own, len(group))
            for own, group in zip(options.by_replica(shares, groups, "shares"), groups, strict=True)
        ],
        options.shares_or_auto(batch_shares, len(groups), "batch_shares"),
    )
    sources = sources_for(model, weights, cast)
    check_devices(ids)
    machine = Machine(ids, limits)
    compiler = Compiler(machine, layout, sources, cast)
    return Program(model, compiler, Session(machine), batch_dims, max_batch, max_length)
