"""What a run tells its caller: a record a step, evaluations, and the result."""

from dataclasses import dataclass, field

from torch import nn

from potluck.training.planning.plan import TrainingPlan


@dataclass(frozen=True)
class EvalRecord:
    """An evaluation after `step` updates. With named sets, `loss` is the first one's."""

    __module__ = "potluck"  # See pickles.py.
    step: int
    seconds: float
    loss: float
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class StepRecord:
    """One finished step, as `on_step` receives it."""

    __module__ = "potluck"  # See pickles.py.
    step: int  # from 1
    steps: int  # the step at which the run will end
    loss: float  # the whole batch's mean, before the update
    seconds: float  # since training began, the runs that this one resumes included
    duration: float  # this step's seconds, without evaluation or checkpoint
    samples: int
    count: float  # what the loss is a mean over: tokens for a language model, else samples
    lr: float  # of the first parameter group, as this step used it
    shares: tuple[int, ...] = ()  # each worker's samples
    evaluation: EvalRecord | None = None


@dataclass(frozen=True)
class DeviceSummary:
    """One worker's part in a run. Times are seconds, and `waiting` is for slower workers."""

    __module__ = "potluck"  # See pickles.py.
    device: str
    samples: int
    computing: float
    exchanging: float
    waiting: float
    optimizer_bytes: int
    fallbacks: tuple[str, ...] = ()  # operations that a compiled replica's device lacks, so the CPU ran


@dataclass(frozen=True, kw_only=True)
class Result:
    """A trained model, on the CPU and in eval mode, and how it got there."""

    __module__ = "potluck"  # See pickles.py.
    model: nn.Module = field(repr=False)
    loss_history: list[float] = field(repr=False)
    eval_history: list[EvalRecord] = field(repr=False)
    optimizer_bytes: int = 0  # over all workers
    stopped: bool = False  # ended before its last step, other than by `patience`
    resumed_from: int = 0  # the step of the checkpoint that the call began from, or 0
    devices: tuple[DeviceSummary, ...] = ()
    plan: TrainingPlan | None = field(default=None, repr=False)  # None if no worker saw the run to its end
    best_step: int | None = None  # with `patience`, the step whose weights `model` has

    @property
    def params(self) -> dict[str, nn.Parameter]:
        return dict(self.model.named_parameters())
