"""What a user sees of a job's memory and time, and of a job that does not fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from potluck.devices.sizes import format_size
from potluck.errors import OutOfMemory


@dataclass(frozen=True)
class TrainingPlan:
    """What each worker holds in a step on the longest samples. Each list has an entry for each worker."""

    __module__ = "potluck"  # See pickles.py.
    devices: list[str]
    weight_bytes: list[int]
    state_bytes: list[int]  # Gradients, and the optimizer's state.
    activation_bytes: list[int]  # With all scratch memory.
    limit_bytes: list[int]
    micro_batch_size: list[int]
    recomputed: list[float]  # The part of a step's arithmetic that repeats the forward pass.
    seconds: float  # An estimate for one step.
    notes: list[str]
    streamed_bytes: list[int] = field(default_factory=list)  # What waits on the host between its uses.
    host_bytes: list[int] = field(default_factory=list)  # What streaming takes, beside the frozen weights.
    link_seconds: list[float] = field(default_factory=list)  # Of copies in a step, some of them hidden.

    def __post_init__(self) -> None:
        for column in self.streamed_bytes, self.host_bytes, self.link_seconds:
            column.extend([0] * (len(self.devices) - len(column)))

    @property
    def peak_bytes(self) -> list[int]:
        return list(map(sum, zip(self.weight_bytes, self.state_bytes, self.activation_bytes, strict=True)))

    @staticmethod
    def joined(plans: Sequence["TrainingPlan"]) -> "TrainingPlan":
        """The plan of workers that step together."""
        lists: dict[str, Any] = {
            each.name: [entry for plan in plans for entry in getattr(plan, each.name)]
            for each in fields(TrainingPlan)
            if each.name != "seconds"
        }
        lists["notes"] = list(dict.fromkeys(lists["notes"]))
        return TrainingPlan(**lists, seconds=max(plan.seconds for plan in plans))

    def table(self) -> str:
        sizes = self.weight_bytes, self.state_bytes, self.activation_bytes, self.peak_bytes, self.limit_bytes
        rows = [["device", "weights", "state", "activations", "peak", "limit", "micro-batch", "recomputed"]]
        for i, device in enumerate(self.devices):
            choices = str(self.micro_batch_size[i]), f"{self.recomputed[i]:.0%}"
            rows.append([device, *(format_size(column[i]) for column in sizes), *choices])
        if any(self.streamed_bytes):
            rows[0] += ["streamed", "host", "link"]
            for i, row in enumerate(rows[1:]):
                row += [format_size(self.streamed_bytes[i]), format_size(self.host_bytes[i])]
                row.append(f"{self.link_seconds[i]:.3g} s")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def __str__(self) -> str:
        time = [f"estimated time: {self.seconds:.3g} s a step"] if self.seconds else []
        return "\n".join([self.table(), *time, *(f"note: {note}" for note in self.notes)])


class OverLimit(OutOfMemory):
    """A step needs more than the limit at every level that is allowed. Nothing of it has run."""


_ADVICE = {
    "recompute": 'recompute="auto"',
    "micro_batch_size": "micro_batch_size={}, which changes the update",
    "seq_len": "samples of at most {} tokens",
    "quantize": 'a model from potluck.quantize(model, "{}")',
    "lora": "an adapter in place of all the weights, such as peft's LoRA of rank {}",
}


class JobDoesNotFit(OutOfMemory):
    """No micro-batch, recomputation or streaming keeps a job within a device's limit.

    `reason` says by how much. `remedies` maps each option that would make it fit to a value: always "memory",
    in bytes, and perhaps "recompute", "micro_batch_size", "seq_len", "quantize" and "lora". `plan` is the one
    that came closest.
    """

    details = ("plan", "missing_bytes", "reason", "remedies")  # These come along from a worker process.

    def __init__(self, plan: TrainingPlan, remedies: Mapping[str, Any], why: str = "") -> None:
        (device,), (peak,), (limit,) = plan.devices, plan.peak_bytes, plan.limit_bytes
        self.plan, self.missing_bytes, self.remedies = plan, peak - limit, {"memory": peak, **remedies}
        parts = f"{format_size(plan.weight_bytes[0])} of weights, {format_size(plan.state_bytes[0])} of state"
        if plan.activation_bytes[0]:
            parts += f" and {format_size(plan.activation_bytes[0])} of activations"
        self.reason = (
            f"The job does not fit on {device}: {format_size(peak - limit)} is missing. It needs {parts}, "
            f"and the limit is {format_size(limit)}.{why and ' '}{why}"
        )
        memory = f'memory="{-(-peak // 2**20)}MiB", on a device that has it'
        advice = [memory, *(_ADVICE[name].format(value) for name, value in remedies.items())]
        super().__init__(f"{self.reason} It would fit with {'; or with '.join(advice)}.")
