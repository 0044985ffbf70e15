"""A layer of a mixture of experts, where each row goes through the one matrix that was chosen for it."""

import torch
from torch import Tensor

from potluck.ir.library import define


def expert_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """Row r is `weight[experts[r]] @ x[r]`, for x of [rows, depth] and weight of [experts, outputs, depth].

    An expert's number is taken modulo their count. The matrix of one that no row has chosen is not read.
    """
    y, experts = x.new_empty(len(x), weight.shape[1]), experts % len(weight)
    for expert in experts.unique().tolist():
        rows = (experts == expert).nonzero()[:, 0]
        y[rows] = torch.nn.functional.linear(x[rows], weight[expert])
    return y


def are_few(rows: int, experts: int) -> bool:
    """Whether a kernel should read a matrix for each row, and not first group the rows by expert."""
    return rows <= 2 * experts


EXPERT_LINEAR = define(
    "(Tensor x, Tensor weight, Tensor experts) -> Tensor",
    expert_linear,
    lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[1]),
)
