"""Deal groups of columns out to devices in the ratio of their shares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from potluck.compiler.sharding.columns import Columns, Groups
from potluck.devices.shares import divide
from potluck.ir.ops import Value


@dataclass(frozen=True)
class Family:
    """Weights whose divisions depend on each other, such as one attention layer's four."""

    weights: list[Value]
    units: np.ndarray  # The groups to deal out, in order.
    repeated: np.ndarray  # Key-value groups, each of which goes wherever its run of the units goes.


def families(found: Columns) -> list[Family]:
    labelled = {**found.rows, **found.columns}
    roots = {weight: np.unique(found.groups.find(labels)) for weight, labels in labelled.items()}
    related = Groups()
    related.new(len(found.groups.parent))
    for own in roots.values():
        related.unite(own, own[:1])
    for queries, keys in found.heads.values():
        related.unite(found.groups.find(queries[:1]), found.groups.find(keys[:1]))
    members: dict[int, list[Value]] = {}
    for weight, own in roots.items():
        members.setdefault(int(related.find(own[:1])[0]), []).append(weight)
    heads = {int(related.find(found.groups.find(pair[0][:1]))[0]): pair for pair in found.heads.values()}
    result = []
    for key, weights in members.items():
        units = np.unique(np.concatenate([roots[weight] for weight in weights]))
        repeated = units[:0]
        if key in heads:
            queries, keys = map(found.groups.find, heads[key])
            if len(units) == len({*queries, *keys}) == len(queries) + len(keys):
                units, repeated = queries, keys
        result.append(Family(weights, units, repeated))
    return result


def deal(found: Columns, shares: Sequence[float], owed: np.ndarray) -> np.ndarray:
    """A bit for each label's owners. What rounding gives a device too much, a later layer gives it less.

    `owed` is the bytes by which each device starts out below its share.
    """
    owners = np.zeros(len(found.groups.parent), dtype=np.int64)
    bits = 1 << np.arange(len(shares))
    fractions, debts = np.array(shares) / sum(shares), np.array(owed, dtype=float)
    for family in families(found):
        nbytes = sum(weight.nbytes for weight in family.weights)
        debts += fractions * nbytes
        wishes = np.maximum(debts, fractions * nbytes / 4)
        if len(family.repeated):
            runs = family.units.reshape(len(family.repeated), -1)
            teams = np.array_split(np.arange(len(shares)), len(runs))
            for key, run, team in zip(family.repeated, runs, teams, strict=True):
                owners[run] = np.repeat(bits[team], _counts(len(run), wishes[team]))
                owners[key] = np.bitwise_or.reduce(owners[run])
        else:
            owners[family.units] = np.repeat(bits, _counts(len(family.units), wishes))
        for weight in family.weights:
            own = owners[
                found.groups.find(found.rows[weight] if weight in found.rows else found.columns[weight])
            ]
            debts -= weight.nbytes * (own[:, None] & bits > 0).mean(axis=0)
    return owners[found.groups.find(np.arange(len(owners)))]


def _counts(units: int, wishes: np.ndarray) -> list[int]:
    """Each device gets some if there are enough, and kernels get the round sizes that they like."""
    grain = next(grain for grain in (64, 32, 16, 8, 1) if grain == 1 or units >= 8 * grain * len(wishes))
    counts = divide(units // grain, wishes.tolist())
    while 0 in counts and max(counts) > 1:
        counts[counts.index(max(counts))] -= 1
        counts[counts.index(0)] += 1
    counts = [grain * count for count in counts]
    counts[-1] += units - sum(counts)
    return counts
