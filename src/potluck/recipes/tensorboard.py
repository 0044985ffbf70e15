"""The rows of metrics.jsonl again, as TensorBoard's events."""

from pathlib import Path
from typing import Any

_TAGS = {"eval_loss": "eval/loss", "lr": "train/learning_rate"}  # As transformers' Trainer names them.


class Board:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def append(self, row: dict[str, Any]) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # A killed run has logged steps that this one repeats. TensorBoard is told to forget them.
            self._writer = SummaryWriter(str(self._folder), purge_step=row["step"], flush_secs=10)
        for key, value in row.items():
            if key != "step" and value is not None:
                self._writer.add_scalar(_TAGS.get(key, f"train/{key}"), value, row["step"])

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
