"""When trained weights, gradients and the optimizer's state stay on the host, and whether they fit there."""

from dataclasses import replace

from torch import nn

from potluck.devices.eager import is_eager
from potluck.devices.sizes import format_size
from potluck.errors import OutOfMemory
from potluck.system.host import available_memory
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.planning.limits import gradient_bytes
from potluck.training.planning.plan import JobDoesNotFit
from potluck.training.settings import Settings


def may_stream(device: str, recompute: bool | str) -> bool:
    """Streaming comes after recomputation. The CPU has no other memory to stream from."""
    return device != "cpu" and recompute is not False


def state_on_host(model: nn.Module, settings: Settings, device: str, limit: int) -> bool:
    """Where trained weights and their gradients alone are too much, or a plan with them has failed."""
    too_much = device in settings.host_state or 2 * gradient_bytes(model) > limit
    return too_much and may_stream(device, settings.recompute)


def with_state_on_host(error: BaseException | None, model: nn.Module, settings: Settings) -> Settings | None:
    """The settings for another attempt, if moving the state off the device could mend this failure."""
    if not isinstance(error, JobDoesNotFit) or len(error.plan.devices) > 1:  # Stages stream nothing.
        return None
    (device,), (limit,), (state,) = error.plan.devices, error.plan.limit_bytes, error.plan.state_bytes
    if not may_stream(device, settings.recompute) or state_on_host(model, settings, device, limit):
        return None
    enough = gradient_bytes(model) + state >= error.missing_bytes
    return replace(settings, host_state=(*settings.host_state, device)) if enough else None


def host_holds(needed: int) -> bool:
    return needed <= available_memory()


def check_workers(model: nn.Module, layout: WorkerLayout) -> None:
    """Each worker process has tensors of its own on the host, whatever its device. This counts the least."""
    if (workers := len(layout.devices)) == 1:
        return
    mirrors = sum(device == "cpu" or not is_eager(device) for device in layout.devices)
    # By gloo, every worker's gradients wait on the host, and arrive there at their owners.
    copies = mirrors + (0 if layout.distinct_gpus else 2 * workers - 1)
    if (needed := copies * gradient_bytes(model)) > (free := available_memory()):
        raise OutOfMemory(
            f"The workers on {', '.join(layout.devices)} need {format_size(needed)} of host memory for their "
            f"weights and gradients, and {format_size(free)} is free. Close other programs, train an "
            "adapter, or give replicas= one list of all the devices."
        )


def check_host(device: str, needed: int, trains_there: bool, held: int = 0) -> None:
    """`needed` is what the job keeps in host memory, beside its frozen weights. It has `held` of that."""
    if needed and needed > (free := available_memory() + held):
        lighter = "an adapter in place of all the weights" if trains_there else "shorter samples"
        raise OutOfMemory(
            f"The job does not fit on {device}, and the host cannot hold the rest: that needs "
            f"{format_size(needed)} of host memory, and {format_size(free)} is free. Close other programs, "
            f"raise memory=, or use {lighter}."
        )
