"""The one place that picks a kind of replica for a device."""

from torch import nn

from potluck.checks.first_use import check_devices
from potluck.devices.eager import is_eager
from potluck.training.loss import LossFn
from potluck.training.planning.host import state_on_host
from potluck.training.planning.limits import compiles, worker_limit
from potluck.training.replicas.eager import EagerReplica
from potluck.training.replicas.replica import Replica
from potluck.training.settings import Settings


def open_replica(
    model: nn.Module,
    loss_fn: LossFn,
    settings: Settings,
    device: str,
    *,
    shared: bool = False,
    on_host: bool = False,
) -> Replica:
    """An eager replica where torch drives the device and the job needs no more, and else a compiled one.

    With `shared`, gradients and weights pass through `parameters` in every step, for other workers. With
    `on_host` the optimizer works on those too, so the caller may change any of them in place between steps.
    """
    check_devices([device])
    if not compiles(model, settings, device, loss_fn):
        return EagerReplica(model, loss_fn, settings, device)
    from potluck.training.replicas.compiled import CompiledReplica  # Importing the compiler takes seconds.
    from potluck.training.replicas.in_torch import CompiledInTorch

    limit = worker_limit(device, settings)
    kind = (
        CompiledInTorch
        if is_eager(device) and not state_on_host(model, settings, device, limit)
        else CompiledReplica
    )
    return kind(model, loss_fn, settings, device, shared, on_host, limit)
