"""A job's optimizer and its learning rates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from potluck.optim.adamw import AdamW4bit

_FLOOR = 0.1  # the last step's rate, as a fraction of the peak


def build_optimizer(parameters: Iterable[nn.Parameter], *, name: str, weight_decay: float) -> Optimizer:
    """One of options.OPTIMIZERS. Its learning rate is for a `Scheduler` to set."""
    if name == "adamw":
        return torch.optim.AdamW(parameters, weight_decay=weight_decay, fused=True)
    codes = "classic" if name == "adamw4bit-classic" else "log"
    return AdamW4bit(parameters, weight_decay=weight_decay, codes=codes)


@dataclass(frozen=True)
class RateSchedule:
    """A linear rise to `peak`, then half a cosine down to a tenth of it.

    >>> [round(RateSchedule(peak=1.0, warmup=2, steps=4).rate(step), 2) for step in (1, 2, 3, 4)]
    [0.5, 1.0, 0.55, 0.1]
    """

    peak: float
    warmup: int
    steps: int

    def rate(self, step: int) -> float:
        if step <= self.warmup:
            return self.peak * step / self.warmup
        top = max(self.warmup, 1)
        done = min(1.0, (step - top) / max(1, self.steps - top))
        return self.peak * (_FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * done)) / 2)


class Scheduler(LRScheduler):
    """Its only state is the step, so a resumed run follows a new --lr or --steps at once."""

    def __init__(self, optimizer: Optimizer, schedule: RateSchedule) -> None:
        self.schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[float | torch.Tensor]:
        return [self.schedule.rate(self.last_epoch + 1) for _ in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
