"""Which samples a draw belongs to. A shape cannot tell, so that is remembered for each place in the code."""

import functools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from potluck.compiler.trace.draws import BatchAxis, Draws
from potluck.training.loss import call_loss_fn
from potluck.training.randomness import derive_seed, has_drawn, reseed
from potluck.training.samples import SampleStream

# A "shared" draw has no batch axis. An "untied" one changes with the batch, but not sample by sample.
Tie = BatchAxis | Literal["shared", "untied"]

_MOST_DRAWS, _PAGE = 1 << 24, 1024
_BY_GENERATOR = "from `random`, `np.random`, `torch.compile`'s code or an operation such as `torch.randperm`"

_TORCH, _POTLUCK = (
    os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "potluck")
)
_LAYERS = os.path.join(_TORCH, "nn", "modules", "")
_DEPTH = 2  # The line that draws, which may be `nn.Dropout`'s, and the one that called it.


@dataclass(slots=True)
class MicroBatch:
    """Consecutive samples of a stream, and all that their random numbers depend on."""

    stream: SampleStream
    places: range
    key: tuple[int | str, ...]  # the run's seed, and what the numbers are for
    step: int = 0
    draw: int = 0  # for `SampleStream.batch`
    watched: bool = False  # whether to spend time on noticing draws from the global generators

    def reseed(self, device: torch.device) -> int:
        """Seed those generators, so that even their draws repeat under the same shares."""
        return reseed(*self.key, self.step, self.places.start, device=device)

    def step_seed(self) -> int:
        """A signed 64-bit number that all workers share."""
        return derive_seed(*self.key, self.step) - 2**63

    def sample_seeds(self) -> Tensor:
        """One int64 for each sample. They are made for many steps at a time, which is quicker."""
        page, first = divmod(self.places.start, _PAGE)
        stop = first + len(self.places)
        return _seeds(self.key, page * _PAGE, (stop // _PAGE + 1) * _PAGE)[first:stop]


@functools.lru_cache(16)
def _seeds(key: tuple[int | str, ...], first: int, count: int) -> Tensor:
    """SplitMix64 of consecutive places."""
    words = np.arange(first, first + count, dtype=np.uint64)
    words = words * np.uint64(0x9E3779B97F4A7C15) + np.uint64(derive_seed(*key))
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    return torch.from_numpy((words ^ words >> np.uint64(31)).view(np.int64))


def still_seeded(first_seed: int) -> bool:
    """Whether torch's generator has the seed of a micro-batch, to which each eager draw adds 1."""
    return 0 <= torch.initial_seed() - first_seed < _MOST_DRAWS


class Site(NamedTuple):
    """The lines of the model that make a draw, the innermost first, and the draw's number of axes."""

    lines: tuple[tuple[str, int], ...]  # files and numbers
    rank: int

    def __str__(self) -> str:
        return ", called at ".join(f"{file}:{line}" for file, line in self.lines) or "loss_fn"


def site_here(rank: int) -> Site:
    """Frames of torch's dispatch and of potluck are left out, since a trace has others than an eager call."""
    lines: list[tuple[str, int]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and len(lines) < _DEPTH and (code := frame.f_code) is not call_loss_fn.__code__:
        file = code.co_filename
        if not file.startswith((_TORCH, _POTLUCK)) or (
            file.startswith(_LAYERS) and not file.endswith("module.py")
        ):
            lines.append((file, frame.f_lineno))
        frame = frame.f_back
    return Site(tuple(lines), rank)


class NewSites(BaseException):
    """A forward pass drew at sites that need a survey, and must be run again. No model may swallow this."""


class Sites:
    """What a replica knows of its model's draws."""

    def __init__(self) -> None:
        self.ties: dict[Site, list[Tie]] = {}  # for each visit in one forward pass
        self.new: set[Site] = set()
        self.untied: str | None = None  # the first numbers found to depend on the micro-batch, in words

    def give_up_on_new(self) -> None:
        while self.new:
            self.ties.setdefault(self.new.pop(), ["untied"])

    def watch(self, first_seed: int, device: torch.device) -> None:
        """Note any use of the global generators, unless other code has seeded them since."""
        if has_drawn(device) and still_seeded(first_seed):
            self.note_untied(_BY_GENERATOR)

    def note_untied(self, which: str) -> None:
        self.untied = self.untied or which


class GuessedDraws(Draws):
    """For a plan. A run finds where a draw's samples lie by running the model: mostly on the first axis."""

    def __init__(self, seed: Tensor, inputs: Any) -> None:
        super().__init__(seed)
        self._seeds = inputs[2]

    def locate(self, ordinal: int, size: Sequence[int]) -> tuple[Tensor, BatchAxis]:
        by_sample = size and size[0] % self._seeds.shape[0] == 0
        return (self._seeds, BatchAxis(0)) if by_sample else super().locate(ordinal, size)


class SampleDraws(Draws):
    """The draws of a micro-batch whose samples have these `seeds`. `seed` is the step's."""

    def __init__(self, seed: Tensor, seeds: Tensor, sites: Sites) -> None:
        super().__init__(seed)
        self.seeds, self.sites = seeds, sites
        self._visits: dict[Site, int] = {}
        self._found: dict[tuple[int, int], tuple[Site, Tie]] = {}  # by ordinal and rank, for recomputation

    def locate(self, ordinal: int, size: Sequence[int]) -> tuple[Tensor, BatchAxis]:
        tie = self.tie(ordinal, size)
        if self.sites.new:
            raise NewSites  # A trace has no effects, so it need not go on.
        return self.seeds_for(tie)

    def seeds_for(self, tie: Tie) -> tuple[Tensor, BatchAxis]:
        if isinstance(tie, BatchAxis):
            return self.seeds, tie
        return self.seed.view(1) if tie == "shared" else self.seeds[:1], BatchAxis(0)

    def tie(self, ordinal: int, size: Sequence[int]) -> Tie:
        if not size:
            return "shared"
        if (ordinal, len(size)) not in self._found:
            site = site_here(len(size))
            if (ties := self.sites.ties.get(site)) is None:
                self.sites.new.add(site)
                return "untied"
            visit = self._visits[site] = self._visits.get(site, -1) + 1
            self._found[ordinal, len(size)] = site, ties[visit % len(ties)]
        site, tie = self._found[ordinal, len(size)]
        if isinstance(tie, BatchAxis) and size[tie.axis] % (self.seeds.shape[0] * abs(tie.runs)) != 0:
            tie = "untied"
        if tie == "untied" and not self.sites.new:  # A pass that met a new site is thrown away.
            self.sites.note_untied(f"drawn at {site}, which are not laid out sample by sample")
        return tie
