"""The loss convention: every loss is a total and a count, and a step minimises their ratio."""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import nn

from potluck import torch_private
from potluck.devices.eager import typed_memory_errors
from potluck.training.labels import LabelLoss, is_transformers_model
from potluck.weights.quantized import exact_products

LossFn = Callable[[Any, Any], Any]


@dataclass(slots=True)
class Loss:
    """One micro-batch's loss."""

    value: torch.Tensor  # as loss_fn gave it: a mean over the samples if `plain`, else a total
    total: float
    count: float
    plain: bool  # loss_fn gave no count, so the samples are the count

    @property
    def has_gradient(self) -> bool:
        # With a count of 0, a total made as mean * count is NaN, and its gradient might be too.
        return self.value.requires_grad and bool(self.count or self.value.isfinite())

    def backward(self, divisor: float) -> None:
        """Add the gradient of `total / divisor`."""
        if self.has_gradient:
            scale = (self.count if self.plain else 1) / divisor
            (self.value if scale == 1 else self.value * scale).backward()


def resolve_loss_fn(model: nn.Module, loss_fn: LossFn | None) -> LossFn:
    if loss_fn is None:
        if not is_transformers_model(model):
            raise TypeError(
                f"loss_fn may be left out only for a transformers model, and {type(model).__name__} is none. "
                "Give a function such as lambda model, batch: F.mse_loss(model(batch[0]), batch[1])."
            )
        floats = torch.promote_types(next(model.parameters()).dtype, torch.float32)
        return LabelLoss(getattr(model.config, "pad_token_id", None), floats)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (model, batch), not {loss_fn!r}.")
    if isinstance(loss_fn, torch_private.Loss) and type(loss_fn).__module__.startswith("torch."):
        raise TypeError(
            f"loss_fn is called with (model, batch), but {type(loss_fn).__name__} takes (output, target). "
            "Give lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    return loss_fn


def choose_collate_fn(loss_fn: LossFn, given: Any) -> Any:
    return loss_fn.collate if given is None and isinstance(loss_fn, LabelLoss) else given


def weight_in_batch(loss_fn: LossFn, count: float, batch_size: int) -> float:
    """A part's count. If the loss is a sum and no mean, the parts of a whole batch count 1 together."""
    return count / batch_size if isinstance(loss_fn, LabelLoss) and loss_fn.summed else count


def compute_loss(
    loss_fn: LossFn, model: nn.Module, batch: Any, samples: int, device: torch.device, precision: str | None
) -> Loss:
    """Run `loss_fn` on a batch of `samples` samples that is already on `device`."""
    with (
        exact_products(),
        torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext(),
    ):
        value, count = call_loss_fn(loss_fn, model, batch)
    return counted(value, value.item(), None if count is None else float(count), samples)


def call_loss_fn(loss_fn: LossFn, model: nn.Module, batch: Any) -> tuple[torch.Tensor, Any]:
    """What `loss_fn` gives, as a mean and None, or as a total and a count, which is a tensor or a number."""
    if not torch.is_grad_enabled():
        # A loss that takes derivatives itself, such as a gradient penalty, fails without autograd.
        with suppress(RuntimeError), typed_memory_errors():
            return _read_returned(loss_fn(model, batch))
    with torch.enable_grad():
        returned = loss_fn(model, batch)
    return _read_returned(returned)


def _read_returned(returned: Any) -> tuple[torch.Tensor, Any]:
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        return _scalar(returned, "loss"), None
    total, count = returned
    is_number = isinstance(count, Real | torch.SymInt | torch.SymFloat)
    return _scalar(total, "total"), count if is_number else _scalar(count, "count").detach()


def counted(value: torch.Tensor, total: float, count: float | None, samples: int) -> Loss:
    """The loss for `call_loss_fn`'s pair, where `total` is `value` as a number."""
    if count is None:
        return Loss(value, total * samples, samples, plain=True)
    if not 0 <= count < math.inf:
        raise ValueError(f"loss_fn returned a count of {count}. A count is finite, and 0 or more.")
    return Loss(value, 0.0 if count == 0 and math.isnan(total) else total, count, plain=False)


def _scalar(value: Any, role: str) -> torch.Tensor:
    advice = "It must return the mean over the batch's samples, or (total, count)."
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(f"loss_fn returned a {role} of shape {tuple(value.shape)}. {advice}")
        return value
    if isinstance(value, Real) and (value == 0 or not torch.is_grad_enabled()):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    raise TypeError(f"loss_fn returned a {type(value).__name__} as its {role}, not a tensor. {advice}")
