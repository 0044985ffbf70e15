"""A benchmark's result: potluck's figure, beside a rival's where there is one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """A number as `target` is the least that `ratio` should be, or the most if `lower_is_better`.

    A target that is no ratio is given in words, and `met` says whether it holds.
    """

    case: str
    unit: str
    ours: float
    rival: str = ""
    theirs: float | None = None
    target: float | str | None = None
    lower_is_better: bool = False
    detail: str = ""
    met: bool | None = None
    device: str = ""

    @property
    def ratio(self) -> float | None:
        return self.ours / self.theirs if self.theirs else None
