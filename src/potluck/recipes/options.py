"""What a user may ask of a language-model job. Imports no torch, so mistakes are reported at once."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from potluck.data.files import check_encoding
from potluck.errors import Error

OPTIMIZERS = ("adamw4bit", "adamw4bit-classic", "adamw")
PRECISIONS = ("auto", "fp32", "bf16")

_LEAST = {
    **dict.fromkeys(("steps", "epochs", "batch_size", "micro_batch_size", "seq_len"), 1),
    **dict.fromkeys(("eval_every", "checkpoint_every"), 1),
    **dict.fromkeys(("held_out", "warmup_steps", "seed", "weight_decay", "max_norm"), 0),
}


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """One field for each flag of `potluck train`. None leaves the choice to the job."""

    model: str | None = None
    data: Path | None = None
    encoding: str | None = None
    out: Path | None = None
    steps: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    seq_len: int | None = None
    lr: float | None = None
    warmup_steps: int | None = None
    weight_decay: float = 0.01
    max_norm: float = 1.0
    optimizer: str = "adamw4bit"
    devices: str = "auto"
    shares: str = "auto"
    precision: str = "auto"
    seed: int = 0
    eval_data: Path | None = None
    held_out: int | None = None
    eval_every: int | None = None
    checkpoint_every: int | None = None
    plot: bool = False

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not least <= value < 2**63:
                raise ValueError(f"--{name.replace('_', '-')} must be from {least} to 2^63, not {value}.")
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise ValueError(f"--lr must be a finite number above 0, such as 1e-4, not {self.lr}.")
        for name, choices in (("optimizer", OPTIMIZERS), ("precision", PRECISIONS)):
            object.__setattr__(self, name, getattr(self, name).lower())
            if getattr(self, name) not in choices:
                raise ValueError(f"--{name} {getattr(self, name)} is unknown. Give {', '.join(choices)}.")
        if self.model == "":
            raise ValueError("--model is empty. Give a model's folder or name, or leave the flag out.")
        if self.encoding is not None:
            object.__setattr__(self, "encoding", check_encoding(self.encoding))
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("--steps and --epochs both say how long to train. Give one of them.")
        if self.eval_data is not None and self.held_out is not None:
            raise ValueError("--eval-data and --held-out both say what to evaluate on. Give one of them.")
        if self.held_out == 0 and self.eval_every is not None:
            raise ValueError("--eval-every has nothing to evaluate with --held-out 0. Leave one out.")
        if self.model is not None and self.data is None:
            raise ValueError("--model needs --data: a text file, a JSON Lines file, or a folder of them.")
        if self.out is None:
            needing = {"--data": self.data, "--plot": self.plot, "--checkpoint-every": self.checkpoint_every}
            for flag, value in needing.items():
                if value:
                    raise ValueError(f"{flag} needs --out: a new folder for the results.")
        if self.plot and find_spec("matplotlib") is None:
            raise Error('--plot needs the matplotlib package. Install potluck with its "plot" extra.')
