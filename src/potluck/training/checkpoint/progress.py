"""How far a run has come."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from potluck.training.checkpoint.fingerprints import Fingerprint
from potluck.training.records import EvalRecord
from potluck.training.settings import Settings


@dataclass(frozen=True)
class Best:
    """The evaluation with the lowest loss so far, in a run with `patience`."""

    step: int
    loss: float
    weights: dict[str, Any]  # on the CPU, and without frozen ones


@dataclass
class Progress:
    position: int = 0  # samples taken from the stream
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    evaluations: list[EvalRecord] = field(default_factory=list)
    fingerprints: list[Fingerprint] = field(default_factory=list)  # of the data that the stream is made of
    survey: list[Fingerprint] = field(default_factory=list)
    best: Best | None = None

    @property
    def step(self) -> int:
        return len(self.losses)

    def state(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "seconds": self.seconds,
            "losses": torch.tensor(self.losses, dtype=torch.float64, device="cpu"),
            "evaluations": [asdict(record) for record in self.evaluations],
            "fingerprints": self.fingerprints,
            "survey": torch.from_numpy(np.array([each or (-1, 0) for each in self.survey], np.float64)),
            "best": self.best and vars(self.best),
        }

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "Progress":
        """The progress in a checkpoint's state. An empty state is the start of a run."""
        if not saved:
            return cls()
        state = saved["progress"]
        evaluations = [EvalRecord(**record) for record in state["evaluations"]]
        losses, fingerprints = state["losses"].tolist(), state.get("fingerprints", [])
        rows = state["survey"].tolist() if "survey" in state else []
        survey = [(int(checksum), signature) if checksum >= 0 else None for checksum, signature in rows]
        best = Best(**state["best"]) if state.get("best") else None
        return cls(state["position"], state["seconds"], losses, evaluations, fingerprints, survey, best)

    def out_of_patience(self, patience: int | None) -> bool:
        if patience is None or self.best is None:
            return False
        return sum(record.step > self.best.step for record in self.evaluations) >= patience

    def horizon(self, settings: Settings, length: int) -> tuple[int, int]:
        """The run's last step, and the position in the stream after it."""
        if self.out_of_patience(settings.patience):
            return self.step, self.position
        if settings.epochs is not None:
            end = settings.epochs * length
            return self.step - (self.position - end) // settings.batch_size, end
        assert settings.steps is not None
        return settings.steps, self.position + (settings.steps - self.step) * settings.batch_size
