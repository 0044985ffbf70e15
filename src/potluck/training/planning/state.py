"""The bytes that an optimizer will hold, before it has taken a step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from potluck.devices.verdicts import FastPath, is_off
from potluck.optim.adamw import AdamW4bit
from potluck.optim.codecs import BLOCK
from potluck.optim.state import SMALL
from potluck.training.models import trainable
from potluck.training.planning.limits import gradient_bytes
from potluck.training.randomness import preserved_randomness
from potluck.training.replicas.replica import build_optimizer
from potluck.training.settings import Parameters, Settings

_PADDING = 1280  # For each parameter: the alignment of its state, and its row in the step's table.
_SIDE = 3  # Of the stand-ins for parameters.


def optimizer_bytes(optimizer: Optimizer, model: nn.Module, settings: Settings) -> int:
    """The state that the model's optimizer will have. Any but ours is made again, and tried on stand-ins."""
    if isinstance(optimizer, AdamW4bit):
        return adamw4bit_bytes(
            [parameter for group in optimizer.param_groups for parameter in group["params"]]
        )
    with preserved_randomness(), torch.device("cpu"):
        small = Parameters(model, lambda p: nn.Parameter(torch.ones([_SIDE] * p.dim(), dtype=p.dtype)))
        optimizer = build_optimizer(small, settings)
        for stand_in in small:
            stand_in.grad = torch.ones_like(stand_in)
        if isinstance(optimizer, torch.optim.SparseAdam):  # It takes no dense gradient.
            return 2 * gradient_bytes(model)
        optimizer.step()
    total = 0
    for stand_in, parameter in zip(small, trainable(model), strict=True):
        for state in filter(torch.is_tensor, optimizer.state.get(stand_in, {}).values()):
            sizes = [own for own, size in zip(parameter.shape, state.shape, strict=False) if size == _SIDE]
            total += int(np.prod(sizes)) * state.itemsize
    return total


def adamw4bit_bytes(parameters: Sequence[torch.Tensor]) -> int:
    counts = [parameter.numel() for parameter in parameters]
    # The last term is the step's table, which names the owner of each tile.
    return sum(_PADDING + (8 * n if n < SMALL else n + 8 * -(-n // BLOCK)) + n // 128 for n in counts)


def steps_each_alone(optimizer: Optimizer) -> bool:
    """Whether it is known to update each parameter by itself, wherever that one's memory is at the time."""
    known = type(optimizer) is AdamW4bit or type(optimizer).__module__.startswith("torch.optim.")
    return known and not _is_hooked(optimizer)


def _is_hooked(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_shader(optimizer: Optimizer, *devices: str) -> bool:
    """Whether it runs on these Vulkan devices. Hooks and subclasses expect the step on the host."""
    off = any(is_off(FastPath.OPTIMIZER, device) for device in devices)
    return type(optimizer) is AdamW4bit and not _is_hooked(optimizer) and not off
