"""Who talks to whom, and with what mixing weights."""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch

Pair = tuple[int, int]
_TOLERANCE = 1e-6  # Admits a matrix that was written in float32.


@dataclass(frozen=True, eq=False)
class Topology:
    """A connected graph of peers. `weights` is its symmetric, doubly stochastic float64 mixing matrix.

    One round of mixing shrinks the peers' disagreement by at least the factor `1 - spectral_gap`.

    >>> topology("star", 3).neighbours
    ((1, 2), (0,), (0,))
    """

    __module__ = "potluck"  # See pickles.py.
    weights: torch.Tensor = field(repr=False)
    neighbours: tuple[tuple[int, ...], ...]
    spectral_gap: float

    def __len__(self) -> int:
        return len(self.neighbours)


def topology(kind: Any, size: int | None = None, *, seed: int = 0) -> Topology:
    """A topology of `size` peers, from a name, a list of edges, or a mixing matrix.

    The names are "ring", "complete", "star", "torus", "exponential" and "random" (drawn from `seed`).
    Names and edges get Metropolis weights.

    >>> round(topology("ring", 8).spectral_gap, 4)
    0.1953
    >>> topology([(0, 1), (1, 2)]).neighbours
    ((1,), (0, 2), (1,))
    """
    if size is not None and (isinstance(size, bool) or not isinstance(size, Integral)):
        raise TypeError(f"The number of peers must be a whole number, not {size!r}.")
    if size is not None and size < 1:
        raise ValueError(f"A topology needs at least one peer, not {size}.")
    if isinstance(kind, Topology):
        weights = kind.weights
    elif isinstance(kind, str):
        if kind not in _NAMED:
            raise ValueError(f"There is no topology named {kind!r}. Choose from {', '.join(_NAMED)}.")
        if size is None:
            raise ValueError(f"Say how many peers there are, as in topology({kind!r}, 8).")
        weights = _metropolis([(i, j) for i, j in _NAMED[kind](size, seed) if i != j], size)
    else:
        rows = _rows(kind)
        if all(len(row) == 2 and all(isinstance(end, Integral) for end in row) for row in rows):
            weights = _from_edges([(int(i), int(j)) for i, j in rows], size)
        else:
            weights = _from_matrix(rows)
    if size is not None and len(weights) != size:
        raise ValueError(
            f"The topology has {len(weights)} peers, but there are {size}. Give one of that size."
        )
    return _connected(weights)


def spanning_tree(neighbours: Mapping[int, Iterable[int]], root: int) -> dict[int, int]:
    """The parent of every peer that `root` reaches, in breadth-first order. The root is its own parent."""
    parents = {root: root}
    order = [root]
    for peer in order:
        for other in sorted(neighbours[peer]):
            if other not in parents:
                parents[other] = peer
                order.append(other)
    return parents


def _cycle(order: Sequence[int]) -> list[Pair]:
    return [(order[i - 1], order[i]) for i in range(len(order))]


def _torus(size: int, seed: int) -> list[Pair]:
    """The squarest grid that fits, wrapped both ways. For a prime size that is a ring."""
    columns = size // max(rows for rows in range(1, math.isqrt(size) + 1) if size % rows == 0)
    across = [range(start, start + columns) for start in range(0, size, columns)]
    down = [range(start, size, columns) for start in range(columns)]
    return [edge for line in across + down for edge in _cycle(line)]


def _random(size: int, seed: int) -> list[Pair]:
    """Two random cycles: always connected, and at most four neighbours each."""
    # Only random() is promised to repeat across Python versions, and every site must draw the same graph.
    draw = random.Random(seed).random
    return [edge for _ in range(2) for edge in _cycle(sorted(range(size), key=lambda _: draw()))]


_NAMED: dict[str, Callable[[int, int], list[Pair]]] = {
    "ring": lambda size, _: _cycle(range(size)),
    "complete": lambda size, _: [(i, j) for i in range(size) for j in range(i)],
    "star": lambda size, _: [(0, i) for i in range(1, size)],
    "torus": _torus,
    "exponential": lambda size, _: [
        (i, (i + 2**power) % size) for i in range(size) for power in range((size - 1).bit_length())
    ],
    "random": _random,
}


def _rows(given: Any) -> list[list[Any]]:
    try:
        return [list(row) for row in (given.tolist() if hasattr(given, "tolist") else given)]
    except TypeError:
        raise TypeError(
            f'A topology is a name such as "ring", a list of edges, or a mixing matrix, not {given!r}.'
        ) from None


def _from_edges(edges: list[Pair], size: int | None) -> torch.Tensor:
    if size is None:
        size = 1 + max((max(edge) for edge in edges), default=0)
    for i, j in edges:
        if i == j:
            raise ValueError(f"The edge ({i}, {j}) joins a peer to itself. Remove it.")
        if min(i, j) < 0 or max(i, j) >= size:
            raise ValueError(f"The edge ({i}, {j}) is out of range: the peers are 0 to {size - 1}.")
    return _metropolis(edges, size)


def _metropolis(edges: list[Pair], size: int) -> torch.Tensor:
    linked = torch.zeros(size, size, dtype=torch.float64, device="cpu")
    for i, j in edges:
        linked[i, j] = linked[j, i] = 1
    degrees = linked.sum(1)
    weights = linked / (1 + torch.maximum(degrees[:, None], degrees[None, :]))
    return weights + torch.diag(1 - weights.sum(1))


def _from_matrix(rows: list[list[Any]]) -> torch.Tensor:
    if any(len(row) != len(rows) for row in rows):
        raise ValueError("A mixing matrix must be square, and an edge must be a pair of whole numbers.")
    if not all(isinstance(weight, int | float) for row in rows for weight in row):
        try:
            rows = [[float(weight) for weight in row] for row in rows]
        except (TypeError, ValueError):
            raise TypeError(
                "A mixing matrix holds numbers, and an edge is a pair of whole numbers."
            ) from None
    weights = torch.tensor(rows, dtype=torch.float64, device="cpu")
    for i, j in (~weights.isfinite() | (weights < 0)).nonzero().tolist():
        raise ValueError(
            f"The mixing matrix is not doubly stochastic: [{i}][{j}] is {rows[i][j]}, "
            "and weights must be finite and not negative."
        )
    for i, j in ((weights - weights.T).abs() > _TOLERANCE).nonzero().tolist():
        raise ValueError(
            f"The mixing matrix is not symmetric: [{i}][{j}] is {rows[i][j]} but [{j}][{i}] is {rows[j][i]}."
        )
    for i, total in enumerate(weights.sum(1).tolist()):
        if abs(total - 1) > _TOLERANCE:
            raise ValueError(
                f"The mixing matrix is not doubly stochastic: row {i} sums to {total:.7g}, not 1."
            )
    return (weights + weights.T) / 2


def _connected(weights: torch.Tensor) -> Topology:
    neighbours = tuple(
        tuple(j for j, weight in enumerate(row) if weight > 0 and j != i)
        for i, row in enumerate(weights.tolist())
    )
    apart = sorted(set(range(len(weights))) - set(spanning_tree(dict(enumerate(neighbours)), 0)))
    if apart:
        raise ValueError(
            f"The topology is disconnected: peer 0 is not connected to {', '.join(map(str, apart))}. "
            "Add an edge between the parts."
        )
    magnitudes = torch.linalg.eigvalsh(weights).abs().sort().values.tolist()
    gap = 1 - magnitudes[-2] if len(weights) > 1 else 1.0
    if gap < 1e-12:
        raise ValueError(
            "The mixing matrix is periodic: the peers would swap values for ever and never agree. "
            "Give each peer some weight on the diagonal."
        )
    return Topology(weights, neighbours, gap)
