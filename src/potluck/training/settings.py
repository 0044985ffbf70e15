"""The options of a run, checked before any work starts."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from potluck.training.metrics import MetricsFn
from potluck.training.samples import check_data


class Parameters(list[nn.Parameter]):
    """What `optimizer=` is given: a list of the trainable parameters in model order, which knows their names.

    >>> [name for name, _ in Parameters(nn.Linear(1, 1)).named_parameters()]
    ['weight', 'bias']
    """

    def __init__(self, model: nn.Module, stand_in: Callable[[Any], nn.Parameter] = lambda own: own) -> None:
        self._named = [(name, stand_in(p)) for name, p in model.named_parameters() if p.requires_grad]
        super().__init__(parameter for _, parameter in self._named)

    def named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return list(self._named)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `potluck.train` that decide what is computed and stored."""

    batch_size: int = 32
    steps: int | None = None
    epochs: int | None = None
    lr: float | None = None
    optimizer: Callable[[Parameters], Optimizer] | None = None
    scheduler: Callable[[Optimizer], LRScheduler] | None = None
    max_norm: float | None = None
    shuffle: bool = True
    seed: int = 0
    collate_fn: Callable[[list[Any]], Any] | None = None
    micro_batch_size: int | None = None
    precision: str | None = None
    memory: Any = None
    recompute: bool | str = "auto"
    compiled: bool | None = None  # Overrules the choice on a device that torch drives, after it has failed.
    host_state: tuple[str, ...] = ()  # The devices that have failed to hold their trained weights and state.
    sync_bytes: tuple[int, ...] = ()  # What one worker needs to exchange each parameter with the others.
    # One worker's part of the free memory of each of its devices, where other workers may share them.
    rooms: Mapping[str, int] = field(default_factory=dict)
    eval_data: Any = None
    eval_every: int | None = None
    eval_first: bool = False
    metrics: MetricsFn | None = None
    patience: int | None = None
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("Give exactly one of steps= and epochs=, to say how long to train.")
        object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size))
        object.__setattr__(self, "seed", whole_number("seed", self.seed, least=None))
        for name in ("steps", "epochs", "micro_batch_size", "eval_every", "patience", "checkpoint_every"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        self._check_update()
        if not (isinstance(self.recompute, bool) or self.recompute == "auto"):
            raise ValueError(f'recompute must be True, False or "auto", not {self.recompute!r}.')
        if not isinstance(self.shuffle, bool):
            raise TypeError(f"shuffle must be True or False, not {self.shuffle!r}.")
        if self.precision not in (None, "fp32", "bf16"):
            raise ValueError(f'precision={self.precision!r} is unknown. Give "bf16" for autocast, or None.')
        for name in ("eval_first", "eval_every", "metrics", "patience"):
            if getattr(self, name) and self.eval_data is None:
                raise ValueError(f"{name}= has nothing to evaluate. Give eval_data= too.")
        if isinstance(self.eval_data, Mapping) and not self.eval_data:
            raise ValueError("eval_data is empty. Give a data set, or a dict of named ones.")
        for key, data in self.eval_sets.items():
            check_data(data, "eval_data" if key is None else f"eval_data[{key!r}]")
        if not isinstance(self.checkpoint_dir, str | os.PathLike | None):
            raise TypeError(f"checkpoint_dir must be a folder's path, not {self.checkpoint_dir!r}.")

    def _check_update(self) -> None:
        for name, example in (
            ("optimizer", "lambda parameters: torch.optim.AdamW(parameters, lr=1e-3)"),
            ("scheduler", "lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 100)"),
            ("collate_fn", "torch.utils.data.default_collate"),
            ("metrics", 'lambda model, batch: {"error": (model(batch[0]) - batch[1]).abs().mean()}'),
        ):
            value = getattr(self, name)
            if value is not None and not callable(value):
                raise TypeError(f"{name} must be a function such as {example}, not a {type(value).__name__}.")
        if self.lr is not None:
            if self.optimizer is not None:
                raise ValueError("lr= is for the default optimizer. Set the rate inside optimizer= instead.")
            if not 0 <= real_number("lr", self.lr) < math.inf:
                raise ValueError(f"lr must be finite and not negative, not {self.lr}.")
        if self.max_norm is not None and not real_number("max_norm", self.max_norm) > 0:
            raise ValueError(f"max_norm must be above 0, or None for no clipping, not {self.max_norm}.")

    @property
    def eval_sets(self) -> dict[str | None, Any]:
        """The sets to evaluate, by name. A lone set's name is None."""
        data = self.eval_data
        if isinstance(data, Mapping) and all(isinstance(name, str) for name in data):
            return dict(data)
        return {} if data is None else {None: data}


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be {least} or more, not {value}.")
    return int(value)


def real_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return float(value)
