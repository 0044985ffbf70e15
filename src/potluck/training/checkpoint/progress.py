"""How far a run has come, and whether a checkpoint belongs to it."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from potluck.errors import Error
from potluck.training.records import EvalRecord
from potluck.training.settings import Settings


class MismatchError(Error, ValueError):
    """The arguments describe another run than the checkpoint, or than another worker, does."""


@dataclass
class Progress:
    position: int = 0  # samples taken from the stream
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    evaluations: list[EvalRecord] = field(default_factory=list)

    @property
    def step(self) -> int:
        return len(self.losses)

    def state(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "seconds": self.seconds,
            "losses": torch.tensor(self.losses, dtype=torch.float64, device="cpu"),
            "evaluations": [asdict(record) for record in self.evaluations],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        evaluations = [EvalRecord(**record) for record in state["evaluations"]]
        return cls(state["position"], state["seconds"], state["losses"].tolist(), evaluations)

    def horizon(self, settings: Settings, length: int) -> tuple[int, int]:
        """The run's last step, and the position in the stream after it."""
        if settings.epochs is not None:
            end = settings.epochs * length
            return self.step - (self.position - end) // settings.batch_size, end
        assert settings.steps is not None
        return settings.steps, self.position + (settings.steps - self.step) * settings.batch_size


def identity(model: nn.Module, length: int, settings: Settings) -> dict[str, Any]:
    """What must be the same for one run to continue another. Starting weights need not be."""
    parts = {name or "the top module": type(module).__name__ for name, module in model.named_modules()}
    for name, parameter in model.named_parameters():
        dtype = str(parameter.dtype).removeprefix("torch.")
        parts[name] = f"{dtype} {list(parameter.shape)}{'' if parameter.requires_grad else ', frozen'}"
    return {
        "model": parts,
        "data length": length,
        "batch size": settings.batch_size,
        "seed": settings.seed,
        "shuffle": settings.shuffle,
    }


def identity_in(state: Any, where: object) -> dict[str, Any]:
    if not (isinstance(state, dict) and {"identity", "progress", "model", "update"} == state.keys()):
        raise MismatchError(f"The checkpoint in {where} is not from potluck.train. Name another folder.")
    return state["identity"]


def differences(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    found = []
    for key in ours | theirs:
        there, here = theirs.get(key, "absent"), ours.get(key, "absent")
        if isinstance(there, dict) and isinstance(here, dict):
            inner = differences(there, here)
            found += [f"in the {key}, {difference}" for difference in inner[:3]]
            found += [f"{len(inner) - 3} more differences in the {key}"] * (len(inner) > 3)
        elif there != here:
            found.append(f"{key} is {there} there and {here} here")
    return found


def check_identity(stored: dict[str, Any], current: dict[str, Any], where: object) -> None:
    if found := differences(stored, current):
        raise MismatchError(
            f"The checkpoint in {where} is from another run: {'; '.join(found)}. "
            "Use that run's settings, or name another folder."
        )
