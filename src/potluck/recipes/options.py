"""What a user may ask of a language-model job. Imports no torch, so mistakes are reported at once."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from potluck.data.columns import parse_columns
from potluck.data.files import check_encoding
from potluck.errors import Error

OPTIMIZERS = ("adamw4bit", "adamw4bit-classic", "adamw")
PRECISIONS = ("auto", "fp32", "bf16")
SAVE_DTYPES = ("auto", "fp32", "fp16", "bf16")
RECOMPUTE: dict[str, str | bool] = {"auto": "auto", "always": True, "never": False}  # as potluck.train has it

_LEAST = {
    **dict.fromkeys(("steps", "epochs", "batch_size", "micro_batch_size", "seq_len"), 1),
    **dict.fromkeys(("eval_every", "checkpoint_every", "lora", "patience"), 1),
    **dict.fromkeys(("held_out", "warmup_steps", "seed", "weight_decay", "max_norm"), 0),
}
_CHOICES = {
    "optimizer": OPTIMIZERS,
    "precision": PRECISIONS,
    "recompute": tuple(RECOMPUTE),
    "save_dtype": SAVE_DTYPES,
}
_NEED_A_MODEL = ("base", "lora", "lora_alpha", "lora_dropout", "lora_targets", "quantize", "save_dtype")


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """One field for each flag of `potluck train`. None leaves the choice to the job."""

    model: str | None = None
    base: str | None = None
    data: Path | None = None
    columns: str | None = None
    encoding: str | None = None
    out: Path | None = None
    lora: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    lora_targets: str | None = None
    quantize: str | None = None
    steps: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    seq_len: int | None = None
    pack: bool | None = None
    lr: float | None = None
    warmup_steps: int | None = None
    weight_decay: float = 0.01
    max_norm: float = 1.0
    optimizer: str = "adamw4bit"
    devices: str = "auto"
    replicas: str | None = None
    shares: str = "auto"
    memory: str | None = None
    recompute: str = "auto"
    precision: str = "auto"
    seed: int = 0
    eval_data: Path | None = None
    held_out: int | None = None
    eval_every: int | None = None
    patience: int | None = None
    checkpoint_every: int | None = None
    save_dtype: str | None = None
    plot: bool = False
    tensorboard: bool = False
    plan: bool = False

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not least <= value < 2**63:
                raise ValueError(f"{flag(name)} must be from {least} to 2^63, not {value}.")
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise ValueError(f"--lr must be a finite number above 0, such as 1e-4, not {self.lr}.")
        if self.lora_alpha is not None and not 0 < self.lora_alpha < math.inf:
            raise ValueError(f"--lora-alpha must be a finite number above 0, not {self.lora_alpha}.")
        if self.lora_dropout is not None and not 0 <= self.lora_dropout < 1:
            raise ValueError(f"--lora-dropout must be from 0 to below 1, not {self.lora_dropout}.")
        if self.targets == []:
            raise ValueError("--lora-targets is empty. Give names of layers, such as q_proj,v_proj.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None:
                if value.lower() not in choices:
                    raise ValueError(f"{flag(name)} {value} is unknown. Give {', '.join(choices)}.")
                object.__setattr__(self, name, value.lower())
        if self.model == "":
            raise ValueError("--model is empty. Give a model's folder or name, or leave the flag out.")
        if self.encoding is not None:
            object.__setattr__(self, "encoding", check_encoding(self.encoding))
        parse_columns(self.columns)
        self._check_combinations()

    @property
    def targets(self) -> list[str] | None:
        """The names in --lora-targets."""
        return None if self.lora_targets is None else sorted(set(self.lora_targets.replace(",", " ").split()))

    def _check_combinations(self) -> None:
        if self.replicas not in (None, "auto") and self.devices != "auto":
            raise ValueError("--replicas names the devices itself. Give either --devices or --replicas.")
        for name in _NEED_A_MODEL:
            if self.model is None and getattr(self, name) is not None:
                raise ValueError(f"{flag(name)} is for a model that is already trained. Give --model too.")
        if self.model is None and self.pack:
            raise ValueError("--pack is for a model that is already trained. Give --model too.")
        if self.data is None and self.columns is not None:
            raise ValueError("--columns names the columns of --data. Give that too.")
        if self.held_out == 0 and self.patience is not None:
            raise ValueError("--patience has no held-out loss to watch with --held-out 0. Leave one out.")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("--steps and --epochs both say how long to train. Give one of them.")
        if self.eval_data is not None and self.held_out is not None:
            raise ValueError("--eval-data and --held-out both say what to evaluate on. Give one of them.")
        if self.held_out == 0 and self.eval_every is not None:
            raise ValueError("--eval-every has nothing to evaluate with --held-out 0. Leave one out.")
        if self.model is not None and self.data is None:
            raise ValueError("--model needs --data: text, JSON, CSV, TSV or Parquet, or a folder of them.")
        if self.out is None and not self.plan:
            for name in ("data", "plot", "tensorboard", "checkpoint_every"):
                if getattr(self, name):
                    raise ValueError(f"{flag(name)} needs --out: a new folder for the results.")
        if self.tensorboard and find_spec("tensorboard") is None:
            raise Error('--tensorboard needs that package. Install potluck with its "plot" extra.')
        if self.plot and find_spec("matplotlib") is None:
            raise Error('--plot needs the matplotlib package. Install potluck with its "plot" extra.')
