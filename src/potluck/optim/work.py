"""What a step hands to an implementation: pieces of parameters, and the rules that update them."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from potluck.optim.noise import step_key

GRADIENT_LIMIT = 2.0**60  # A gradient this large has no safe square, and counts as zero in the moments.


class Rule(NamedTuple):
    """The coefficients of one parameter group at one step. The kernels read them in this order."""

    lr: float | Tensor
    weight_decay: float
    beta1: float
    gain1: float  # 1 - beta1, negated to maximize
    beta2: float
    gain2: float
    unbias1: float  # Adam's bias correction of m
    unbias2: float  # and of the square root of v
    eps: float
    key: int  # seeds the step's stochastic rounding

    @classmethod
    def of(cls, group: Mapping[str, Any], step: int) -> "Rule":
        beta1, beta2 = map(float, group["betas"])
        return cls(
            lr=group["lr"],
            weight_decay=float(group["weight_decay"]),
            beta1=beta1,
            gain1=beta1 - 1 if group["maximize"] else 1 - beta1,
            beta2=beta2,
            gain2=1 - beta2,
            unbias1=1 / (1 - beta1**step),
            unbias2=(1 - beta2**step) ** -0.5,
            eps=float(group["eps"]),
            key=step_key(step),
        )


RULE = struct.Struct("=9fI")


def pack_rules(rules: Sequence[Rule]) -> bytes:
    return b"".join([RULE.pack(*rule) for rule in rules])


class Piece(NamedTuple):
    """Consecutive elements of a parameter, from the start of a block. Every tensor is contiguous."""

    param: Tensor
    grad: Tensor
    first: Tensor  # codes, or m
    second: Tensor  # scales, or v
    form: str  # "log", "classic" or "fp32"
    salt: int  # added to the rule's key, so that each element has its own noise
    rule: int  # an index into the step's rules


# The columns of the kernels' table, which has a row of int64 for each piece.
PARAM, GRAD, FIRST, SECOND, COUNT, FIRST_TILE, SALT, RULE_INDEX, IS_FP32, COLUMNS = range(10)


def tabulate(pieces: Sequence[Piece], tile: int) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """The kernels' table, and the row that each tile of `tile` elements belongs to."""
    rows, tiles, total = [], [], 0
    for piece in pieces:
        count = piece.param.numel()
        addresses = map(Tensor.data_ptr, (piece.param, piece.grad, piece.first, piece.second))
        rows.append((*addresses, count, total, piece.salt, piece.rule, piece.form == "fp32"))
        tiles.append(-(-count // tile))
        total += tiles[-1]
    return np.array(rows, dtype=np.int64), np.repeat(np.arange(len(rows), dtype=np.int32), tiles)
