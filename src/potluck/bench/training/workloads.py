"""The models that `potluck bench train` trains, the same for potluck and for its rivals."""

import copy
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

LossFn = Callable[[Any, Any], torch.Tensor]


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    data: TensorDataset
    loss_fn: LossFn
    batch_size: int


def workload(name: str, on_gpu: bool) -> Workload:
    """The "small" or "convolutional" network, or a language model by name or folder. A GPU gets more data."""
    torch.manual_seed(0)
    if name == "small":
        inputs = torch.randn(128, 4)
        model: nn.Module = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        return Workload(model, TensorDataset(inputs, inputs @ torch.randn(4, 2)), _squared_error, 32)
    if name == "convolutional":  # much arithmetic on few weights
        layers = [layer for width in (3, 64, 64, 64) for layer in (nn.Conv2d(width, 64, 3), nn.ReLU())]
        model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
        side = 192 if on_gpu else 24
        data = TensorDataset(torch.randn(256, 3, side, side), torch.randint(10, (256,)))
        return Workload(model, data, _cross_entropy, 64)

    # Imported here, so that torchrun's start-up on the networks above includes none of potluck.
    from potluck.bench.harness.models import language_model
    from potluck.models.pretrained import context_length

    language = language_model(name)
    length = min(512 if on_gpu else 64, context_length(language.config) or 512)
    tokens = torch.randint(language.config.vocab_size, (64, length))
    return Workload(language, TensorDataset(tokens), next_token, 16 if on_gpu else 4)


def adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4)


def _squared_error(model: nn.Module, batch: Any) -> torch.Tensor:
    return functional.mse_loss(model(batch[0]), batch[1])


def _cross_entropy(model: nn.Module, batch: Any) -> torch.Tensor:
    return functional.cross_entropy(model(batch[0]), batch[1])


def next_token(model: nn.Module, batch: Any) -> torch.Tensor:
    return model(input_ids=batch[0], labels=batch[0], use_cache=False).loss


class Stopwatch:
    """A loss function that notes when each step begins, so that every side is timed in the same way.

    With `slowdown=3`, the first worker to arrive does all of its arithmetic three times.
    """

    def __init__(self, loss_fn: LossFn, folder: Path, slowdown: int = 1) -> None:
        self._loss_fn, self._folder, self._slowdown = loss_fn, folder, slowdown
        self._log: int | None = None
        self._twin: nn.Module | None = None

    def __call__(self, model: nn.Module, batch: Any) -> torch.Tensor:
        if not model.training:
            return self._loss_fn(model, batch)
        if self._log is None:
            self._log = os.open(self._folder / f"{os.getpid()}.times", os.O_WRONLY | os.O_CREAT)
            if self._slowdown > 1 and _claim(self._folder / "slow"):
                self._twin = copy.deepcopy(getattr(model, "module", model))
        os.write(self._log, b"%f\n" % time.time())
        if self._twin is not None:
            for _ in range(self._slowdown - 1):
                torch.autograd.grad(self._loss_fn(self._twin, batch), list(self._twin.parameters()))
        return self._loss_fn(model, batch)

    def times(self) -> list[float]:
        """When each step began, on the worker that took part in most."""
        if self._log is not None:
            os.close(self._log)
            self._log = None
        return max(([*map(float, log.read_text().split())] for log in self._folder.glob("*.times")), key=len)


def _claim(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
