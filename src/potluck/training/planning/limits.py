"""What can be said of a job's memory before its model is traced."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from potluck.data.samples import next_token_loss
from potluck.devices.capacities import capacity
from potluck.devices.eager import is_eager
from potluck.devices.listing import free_bytes
from potluck.devices.sizes import memory_limits
from potluck.training.labels import LabelLoss
from potluck.training.models import trainable
from potluck.training.planning.plan import JobDoesNotFit, TrainingPlan
from potluck.training.settings import Settings
from potluck.weights.formats import FORMATS
from potluck.weights.quantized import QuantizedTensor

_USABLE = 0.95  # Of free memory. A driver takes some for its kernels and commands.
_TIGHT = 0.25  # Where weights and state take more of the limit, activations may well not fit.
_LARGE = 512 << 20  # Bytes of a quantized model, from which compiling it soon pays.
_MANY_STEPS = 50  # From which compiling a smaller one pays on CUDA.
_EAGER_LOGIT_BYTES = 12  # A logit, its log-probability, and their gradient.
_QUANTIZED_BYTES = 0.62  # For each number, in Q4_K_M.
_ADAPTER = 1.1  # About what frozen weights come to with an adapter and its state, at most.


def weight_bytes(model: nn.Module) -> int:
    tensors = (*model.parameters(), *model.buffers())
    return sum(t.blocks.nbytes if isinstance(t, QuantizedTensor) else t.numel() * t.itemsize for t in tensors)


def gradient_bytes(model: nn.Module) -> int:
    return sum(parameter.numel() * parameter.itemsize for parameter in trainable(model))


def limit_of(device: str, given: int | None) -> int:
    return int(_USABLE * free_bytes(device)) if given is None else given


def worker_limit(device: str, settings: Settings) -> int:
    """`settings` are one worker's."""
    (given,) = memory_limits(settings.memory, 1)
    return limit_of(device, settings.rooms.get(device) if given is None else given)


def shared_limit(device: str, given: int | None, sharers: Sequence[tuple[str, int | None]]) -> int:
    """`sharers` has the device and the given limit of each worker or stage on this machine."""
    if given is not None:
        return given
    devices, limits = zip(*sharers, strict=True)
    return int(_USABLE * capacity(device, devices, limits, free_bytes("cpu")))


def compiles(model: nn.Module, settings: Settings, device: str, loss_fn: object = None) -> bool:
    """Only a graph can be computed again in parts, or be planned. Other jobs run eagerly where they can."""
    if not is_eager(device):
        return True
    if settings.compiled is not None:
        return settings.compiled
    if settings.recompute is True or settings.memory is not None:
        return True
    if (weights := weight_bytes(model)) < _LARGE:
        return False
    if _is_quantized(model):
        return True
    # A caller's own loss may read what changes between steps, which a graph would keep as it first was.
    if not (loss_fn in (None, next_token_loss) or isinstance(loss_fn, LabelLoss)):
        return False
    # A GPU that runs out says so, and the job is then compiled. A host ends the process.
    return device == "cpu" and weights + gradient_bytes(model) > _TIGHT * worker_limit(device, settings)


def compiling_pays(model: nn.Module, device: str, steps: int) -> bool:
    """On CUDA, the many small operations of a small quantized model's eager step wait for the host."""
    return device.startswith("cuda") and steps >= _MANY_STEPS and _is_quantized(model)


def logits_are_tight(count: int, device: str, settings: Settings) -> bool:
    return _EAGER_LOGIT_BYTES * count > _TIGHT * worker_limit(device, settings)


def check_state(model: nn.Module, device: str, limit: int) -> None:
    """Trained weights and their gradients are allocated before a step is planned."""
    if 2 * (gradients := gradient_bytes(model)) > limit:
        plan = uncompiled_plan(device, model, gradients, limit, 1)
        raise JobDoesNotFit(
            plan, lighter_model(model, limit), "That is before the optimizer and activations."
        )


def is_tight(model: nn.Module, settings: Settings, limit: int) -> bool:
    """Whether to plan before the first step."""
    return settings.memory is not None or weight_bytes(model) + gradient_bytes(model) > _TIGHT * limit


def uncompiled_plan(
    device: str, model: nn.Module, state: int, limit: int, size: int, *notes: str
) -> TrainingPlan:
    return TrainingPlan([device], [weight_bytes(model)], [state], [0], [limit], [size], [0.0], 0.0, [*notes])


def lighter_model(model: nn.Module, room: int) -> dict[str, Any]:
    """The remedies that change the model. They are estimates, since there is no such model to compile."""
    weights = weight_bytes(model)
    if 2 * gradient_bytes(model) > weights and _ADAPTER * weights <= room:
        return {"lora": 16}
    small = _ADAPTER * _QUANTIZED_BYTES * sum(parameter.numel() for parameter in model.parameters())
    in_blocks = any(
        isinstance(each, QuantizedTensor) and each.format in FORMATS for each in model.parameters()
    )
    return {"quantize": "q4_k_m"} if small <= room and not in_blocks else {}


def _is_quantized(model: nn.Module) -> bool:
    return any(isinstance(parameter, QuantizedTensor) for parameter in model.parameters())
