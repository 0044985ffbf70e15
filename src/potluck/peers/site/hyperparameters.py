"""A peer's optimizer and scheduler as they were at step 0, before a checkpoint or a step changed them."""

import copy
import warnings
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from potluck.training.replicas.replica import Replica

_COMPARED = ("lr", "momentum", "nesterov", "betas", "eps", "weight_decay", "maximize")


class Hyperparameters:
    def __init__(self, replica: Replica) -> None:
        self._optimizer, self._scheduler, self._settings = (
            replica.optimizer,
            replica.scheduler,
            replica.settings,
        )
        groups = self._optimizer.param_groups
        self._groups = [copy.deepcopy({k: v for k, v in group.items() if k != "params"}) for group in groups]
        self._schedule = copy.deepcopy(self._scheduler.state_dict()) if self._scheduler else {}

    def terms(self) -> dict[str, Any]:
        """The settings that neighbours must share. Seeds, batch sizes and devices are each peer's own."""
        return {
            "steps": self._settings.steps,
            "optimizer": type(self._optimizer).__name__,
            "scheduler": type(self._scheduler).__name__ if self._scheduler else None,
            "max_norm": self._settings.max_norm and float(self._settings.max_norm),
        } | {name: ", ".join(_spelled(group.get(name)) for group in self._groups) for name in _COMPARED}

    def move_schedule(self, now: int, step: int) -> None:
        """Take the scheduler from step `now` to `step`. One that follows the loss stays where it is."""
        if self._scheduler is None or isinstance(self._scheduler, ReduceLROnPlateau):
            return
        if step < now:  # A scheduler only goes forwards, so it begins again.
            for group, first in zip(self._optimizer.param_groups, self._groups, strict=True):
                group.update(copy.deepcopy(first))
            self._scheduler.load_state_dict(copy.deepcopy(self._schedule))
            now = 0
        with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has not stepped.
            for _ in range(step - now):
                self._scheduler.step()


def _spelled(value: Any) -> str:
    """The same text for 1, 1.0 and tensor(1.), and for a list and a tuple."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_spelled, value))})"
    return str(value) if value is None or isinstance(value, bool | str) else repr(float(value))
