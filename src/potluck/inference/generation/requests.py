"""A request, and how pieces of several are packed into the inputs of one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from potluck.compiler.generation import StepInputs, StepShape
from potluck.inference.generation.kv_cache import Lease
from potluck.inference.generation.sampling import PenaltyTable, Sampling
from potluck.ir.attention import PAGE
from potluck.ir.sampling import NO_TOKEN

ROW = 64  # Tokens of a prompt in one row of a step, at most.
_SHORTEST_ROW = 16
_SMALLEST_TABLE = 1024
_NO_PENALTIES = np.array([1, 0, 0, 0], np.float32)


@dataclass(eq=False)
class Request:
    """One text that grows by a token whenever the engine has read all of it."""

    tokens: list[int]  # The prompt, and then the new ones.
    limit: int  # The most tokens that it will have.
    sampling: Sampling
    replica: int = 0
    wants_scores: bool = False  # Then the engine leaves `scores`, and its caller appends a token.
    scores: torch.Tensor | None = None
    drawn: int = NO_TOKEN  # What the devices drew from `scores`.
    # Is given a position in the prompt, and the scores of the tokens from there on. Nothing is then shared.
    scorer: Callable[[int, torch.Tensor], None] | None = None
    ahead: int | None = None  # It takes pages for only so many more tokens at a time, in place of `limit`.
    crowded_out: bool = False  # Whether the cache had no room for it.
    found: int = 0  # Tokens of the prompt that were in the cache already.
    overflowed: bool = False  # Its scores were not finite, so it got no token.
    pending: int = 0  # Tokens that queued steps will choose.
    computed: int = 0  # Tokens whose keys and values are in the cache, or that queued steps will put there.
    lease: Lease | None = None
    prompt: int = field(init=False)
    table: PenaltyTable = field(init=False)

    def __post_init__(self) -> None:
        self.prompt = len(self.tokens)
        self.table = PenaltyTable(self.sampling, self.prompt, self.limit)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def unread(self) -> int:
        return self.length - self.computed


class Piece(NamedTuple):
    """The tokens of a request that one step reads."""

    request: Request
    start: int
    stop: int

    @property
    def scored(self) -> int:
        """How many of its tokens are picked for the request's `scorer`: all, or none."""
        return self.stop - self.start if self.request.scorer and self.start < self.request.prompt - 1 else 0


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def step_shape(counts: Sequence[int], table: int = 0, gives_scores: bool = False) -> StepShape:
    """For pieces of so many tokens. Sizes are rounded up, since each shape is compiled and recorded."""
    if table:
        table = max(_SMALLEST_TABLE, power_of_two(table))
    if max(counts) == 1:
        rows = power_of_two(len(counts))
        rows -= rows // 4 * (4 * len(counts) <= 3 * rows)  # 1, 2, 3, 4, 6, 8, 12 and so on.
        return StepShape(rows, 1, rows, table, gives_scores)
    length = min(ROW, max(_SHORTEST_ROW, power_of_two(max(counts))))
    rows = power_of_two(sum(-(-count // length) for count in counts))
    return StepShape(rows, length, power_of_two(len(counts)), table, gives_scores)


def shape_of(pieces: Sequence[Piece]) -> StepShape:
    scored = sum(piece.scored for piece in pieces)
    shape = step_shape(
        [stop - start for _, start, stop in pieces],
        max(request.table.size(request.lease.capacity) for request, _, _ in pieces if request.lease),
        bool(scored) or any(request.wants_scores for request, _, _ in pieces),
    )
    if not scored or shape.row_length == 1:
        return shape
    return shape._replace(picks=power_of_two(sum(piece.scored or 1 for piece in pieces)))


def pack(pieces: Sequence[Piece], shape: StepShape, width: int, vocabulary: int) -> list[torch.Tensor]:
    """Each piece begins a row, and its last token is picked. What is left over is padding, all zeros.

    After those picks come the other tokens of the pieces that are scored.
    """
    count, picks, table = shape.rows * shape.row_length, shape.picks, shape.penalized
    inputs = StepInputs(
        tokens=np.zeros((1, count), np.int64),
        positions=np.zeros((1, count), np.int64),
        lengths=np.zeros((1, count), np.int64),
        slots=np.zeros(count, np.int64),
        spans=np.zeros((count, 2), np.int32),
        pages=np.zeros((shape.rows, width), np.int32),
        picks=np.zeros(picks, np.int64),
        settings=np.zeros((picks, 4), np.float32),
        seeds=np.zeros(picks, np.int64),
        sources=np.zeros(count, np.int64),
        targets=np.ones(picks, np.int64),
        penalties=np.tile(_NO_PENALTIES, (picks, 1)),
        penalized=np.full((picks, table), vocabulary, np.int64),
        amounts=np.zeros((picks, 2, table), np.float32),
    )
    row, picked = 0, len(pieces)
    for i, (request, start, stop) in enumerate(pieces):
        assert request.lease
        numbers, rows = request.lease.numbers, -(-(stop - start) // shape.row_length)
        own = slice(row * shape.row_length, row * shape.row_length + stop - start)
        inputs.pages[row : row + rows, : len(numbers)] = numbers
        inputs.positions[0, own] = positions = np.arange(start, stop)
        inputs.lengths[0, own] = request.length
        inputs.slots[own] = numbers[positions // PAGE] * PAGE + positions % PAGE
        inputs.spans[own, 1] = positions + 1
        # A chosen token is kept on the devices under the number of its request's last page.
        inputs.picks[i], inputs.targets[i] = own.stop - 1, numbers[-1] + 1
        if more := max(0, pieces[i].scored - 1):
            inputs.picks[picked : picked + more] = np.arange(own.start, own.stop - 1)
            picked += more
        if request.pending:
            inputs.sources[own] = numbers[-1] + 1
        else:
            inputs.tokens[0, own] = request.tokens[start:stop]
        inputs.settings[i] = request.sampling.settings
        inputs.seeds[i] = request.sampling.seed_for(stop - request.prompt)
        if table and stop == request.length:
            inputs.penalties[i], tokens, amounts = request.table.row(request.tokens, stop)
            inputs.penalized[i, : len(tokens)] = np.minimum(tokens, vocabulary)
            inputs.amounts[i, :, : len(tokens)] = amounts
        row += rows
    return list(map(torch.from_numpy, inputs))
