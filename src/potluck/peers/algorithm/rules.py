"""The update rules, as pure functions of flat vectors.

With weights x, gradient g, tracked gradient y, mixing weights w and a correction c on each edge, a step of
peer i is

    y_i  = g_i + sum_j c_ij                  `tracked`; the optimizer then steps x_i along y_i
    x_i += sum_j w_ij (x'_j - x'_i)          each term a `pull`
    c_ij +=      w_ij (y'_j - y'_i)          a `pull` again, edge by edge

where a prime marks the public copy that both ends of an edge hold. Both ends compute the same
difference, so c_ij = -c_ji exactly, and the y sum to the gradients over whichever edges exist.
"""

from collections.abc import Iterable

from torch import Tensor


def tracked(gradient: Tensor, corrections: Iterable[Tensor]) -> Tensor:
    """This peer's estimate of the mean gradient of all peers."""
    return sum(corrections, start=gradient)


def pull(mine: Tensor, theirs: Tensor, weight: float) -> Tensor:
    """One edge's share of the disagreement between its two public copies.

    It is rounded before it is added to anything: a fused multiply-add at only one end would break symmetry.
    """
    return (theirs - mine).mul_(weight)
