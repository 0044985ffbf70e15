"""`potluck.wrap` and `potluck.unwrap`."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from potluck.autograd.stages import Stages, chosen_devices
from potluck.devices.listing import DeviceRequest
from potluck.inference.options import Limit, check_model
from potluck.wrapping.methods import Options, Wrapping, wrappings_of

M = TypeVar("M", bound=nn.Module)


def wrap(
    model: M,
    devices: DeviceRequest = "auto",
    memory: Limit | Sequence[Limit] = None,
    precision: str | None = None,
) -> M:
    """Run a model's forward and backward passes on devices, inside any training loop. Returns the model.

    To its caller it stays a CPU model. Several devices each hold some of its layers. `memory` limits them,
    and what does not fit is streamed from the host. `precision="bf16"` is as autocast.

    >>> model = wrap(torch.nn.Linear(4, 1), devices="cpu")
    >>> model(torch.ones(3, 4)).sum().backward()
    >>> unwrap(model).bias.grad
    tensor([3.])
    """
    _check(model)
    check_model(model, None, None)
    if precision not in (None, "bf16"):
        raise ValueError(f'precision must be None or "bf16", not {precision!r}.')
    options = Options(chosen_devices(devices, memory), torch.bfloat16 if precision else None)
    # Models that share a module or a tensor share their devices too.
    earlier = wrappings_of(model)
    roots = [root for each in earlier for root in each.roots]
    if [each.options for each in earlier] != [options]:
        for each in earlier:
            each.close()
        earlier = [Wrapping(options, Stages(options.devices))]
    inner = set(model.modules())
    earlier[0].cover([*(root for root in roots if root not in inner), model])
    return model


def unwrap(model: M) -> M:
    """Bring weights, gradients and optimizer state to the host, release the devices, and return the model."""
    _check(model)
    for each in wrappings_of(model):
        each.close()
    return model


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {model!r:.80}.")
