"""metrics.jsonl: one JSON object a step, however often the run was stopped and resumed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from potluck.errors import Error
from potluck.storage.json_values import finite
from potluck.training.records import StepRecord

_TAGS = {"eval_loss": "eval/loss", "lr": "train/learning_rate"}  # As transformers' Trainer names them.


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._next_step: int | None = None

    def append(self, record: StepRecord) -> dict[str, Any]:
        """Returns the row that it wrote."""
        row = {
            "step": record.step,
            "loss": record.loss,
            "lr": record.lr,
            "tokens": round(record.count),
            "tokens_per_second": round(record.count / max(record.duration, 1e-9), 1),
            "seconds": round(record.seconds, 3),
        }
        if record.evaluation is not None:
            row |= {**record.evaluation.metrics, "eval_loss": record.evaluation.loss}
        row = finite(row)
        try:
            if record.step != self._next_step:
                self.keep_until(record.step - 1)
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise Error(f"Cannot write {self.path}: {error.strerror}. Mend that, then run again.") from error
        self._next_step = record.step + 1
        return row

    def keep_until(self, step: int) -> None:
        """Drop later steps, which a killed run logged but did not checkpoint, and a half-written line."""
        end = max((end for row, end in self._rows() if row["step"] <= step), default=0)
        with self.path.open("ab") as file:
            file.truncate(end)

    def read(self) -> list[dict[str, Any]]:
        return [row for row, _ in self._rows()]

    def _rows(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole row, and the offset of its end."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield row, file.tell()


class Board:
    """The same rows, as TensorBoard's events."""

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
