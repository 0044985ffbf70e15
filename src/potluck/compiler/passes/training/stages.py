"""Cut a graph of a loss and its gradients into stages, each with a forward pass and a backward pass.

A cut is given by the stage of each weight, its home, so one cut serves every graph of a model. The forward
pass goes up through the stages in program order, and the backward pass comes down. Any such division gives
the right result: a value goes straight to each stage that reads it, and a weight that is read away from home
has a copy there. The costs below only decide how much crosses.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from potluck.compiler.passes.fold import free_and_fixed, with_views
from potluck.ir.bundle import BUNDLE
from potluck.ir.graph import Graph, Weight, prune
from potluck.ir.ops import Op, Value, aten

Homes = Mapping[str, int]  # By the weight's name.
_Gains = Sequence[tuple[Collection[int], int]]  # Stages, and the bytes that an operation spares on those.

_PIN = 1 << 48  # More bytes than ever cross.
_FAR = 1 << 60


@dataclass(frozen=True, eq=False)
class Part:
    """One stage's graph. Its inputs, and what it sends, are values of the whole graph.

    Its last inputs are `tangents`, from later stages. Its outputs are a bundle of `results` and of the new
    contents of `changed`, then `gradients`, then `returned`.
    """

    graph: Graph
    tangents: int
    results: tuple[Value, ...]  # For later stages, and the caller.
    returned: tuple[Value, ...]  # For earlier stages.
    gradients: tuple[str, ...]  # Of a weight that several stages read, each has a term.
    changed: tuple[str, ...]


@dataclass(frozen=True)
class Unit:
    """What lies between two places where a cut may go."""

    names: tuple[str, ...]  # The weights that it is the first to read.
    entering: tuple[Value, ...]  # What crosses a cut before it.


class Cutter:
    """The graph's outputs are `results`, the gradients of `trained`, and the new contents of `changed`."""

    def __init__(
        self,
        graph: Graph,
        trained: Sequence[str],
        changed: Sequence[str],
        nbytes: Callable[[Value], int],
        results: int = 1,
    ) -> None:
        self.graph, self._nbytes, self._results = graph, nbytes, graph.outputs[:results]
        self._gradients = dict(zip(trained, graph.outputs[results:], strict=False))
        self._changed = dict(zip(changed, graph.outputs[results + len(trained) :], strict=True))
        self._free, fixed = free_and_fixed(graph)
        self._makers = {value: op for op in fixed for value in op.outputs}
        self._reads = {op: self._bases(op.inputs) for op in fixed}
        ends = [fixed.index(self._makers[v]) for v in self._bases(self._results) if v in self._makers]
        start = max(ends, default=-1) + 1
        updates = set(prune(replace(graph, outputs=tuple(self._changed.values()))).ops)
        self._forward = fixed[:start]
        self._updates = [op for op in fixed[start:] if op in updates]
        self._backward = [op for op in fixed[start:] if op not in updates]
        self._first: dict[str, int] = {}  # Where the forward pass first reads each weight.
        for i, op in enumerate(self._forward):
            for name in self._names(op):
                self._first.setdefault(name, i)

    def _bases(self, values: Iterable[Value]) -> list[Value]:
        """What these are views of. Views are made again wherever they are read."""
        bases = []
        for value in values:
            bases += self._bases(self._free[value].inputs) if value in self._free else [value]
        return list(dict.fromkeys(bases))

    def weights(self, op: Op) -> list[Weight]:
        return [self.graph.weights[value] for value in self._reads[op] if value in self.graph.weights]

    def _names(self, op: Op) -> list[str]:
        return [weight.source.name for weight in self.weights(op)]

    def _maker(self, value: Value) -> Op | None:
        return next((self._makers[base] for base in self._bases([value]) if base in self._makers), None)

    def _lives(self, ops: Sequence[Op]) -> dict[Value, tuple[int, int]]:
        """The first and the last operation that each value would cross a cut before."""
        born = {value: i + 1 for i, op in enumerate(ops) for value in op.outputs}
        return {v: (born[v], i) for i, op in enumerate(ops) for v in self._reads[op] if v in born}

    def _crossing(self, ops: Sequence[Op]) -> list[int]:
        change = [0] * (len(ops) + 1)
        for value, (first, last) in self._lives(ops).items():
            change[first] += self._nbytes(value)
            change[last + 1] -= self._nbytes(value)
        return list(itertools.accumulate(change))

    def units(self, known: Collection[str], most: int) -> list[Unit]:
        """The `known` weights in order, in at most so many runs, whose edges are where little crosses."""
        first = {name: i for name, i in self._first.items() if name in known}
        crossing, lives = self._crossing(self._forward), self._lives(self._forward)
        place = {op: i for i, op in enumerate(self._forward)}
        barred: set[int] = set()  # A buffer is read and written on one stage.
        for name, value in self._changed.items():
            if name in first and (maker := self._maker(value)) in place:
                barred.update(range(first[name] + 1, place[maker] + 1))
        gaps = (set(range(a + 1, b + 1)) - barred for a, b in itertools.pairwise(sorted({*first.values()})))
        places = [min(sorted(gap), key=crossing.__getitem__) for gap in gaps if gap]
        step = max(1, -(-len(places) // (most - 1)))
        cuts = [min(places[i : i + step], key=crossing.__getitem__) for i in range(0, len(places), step)]
        return [
            Unit(
                tuple(name for name, i in first.items() if start <= i < stop),
                tuple(value for value, (born, last) in lives.items() if born <= start <= last),
            )
            for start, stop in itertools.pairwise([0, *cuts, len(self._forward)])
        ]

    def stages(self, homes: Homes, count: int) -> tuple[dict[Op, int], dict[str, list[Value]]]:
        """Each operation's stage, and the terms of each gradient. Their sum is not among the operations."""
        gains: dict[Op, list[tuple[Collection[int], int]]] = {op: [] for op in self._reads}
        pins = [(name, self._forward[i]) for name, i in self._first.items()]
        for name, op in (*pins, *((name, self._maker(value)) for name, value in self._changed.items())):
            if op and name in homes:
                gains[op].append(([homes[name]], _PIN))
        stages = _rising(self._forward, gains, self._crossing(self._forward), count)
        for op in self._updates:
            made = (stages[self._makers[value]] for value in self._reads[op] if value in self._makers)
            stages[op] = max([*made, *(homes.get(name, 0) for name in self._names(op))], default=0)

        # The backward pass has the stages in reverse, and each operation goes where its operands are.
        present: dict[Value | str, set[int]] = {}
        for op, stage in stages.items():
            touched: list[Value | str] = [*self._reads[op], *op.outputs, *self._names(op)]
            for each in touched:
                present.setdefault(each, set()).add(count - 1 - stage)
        terms = {
            name: self._terms(value) if len(present.get(name, ())) > 1 else [value]
            for name, value in self._gradients.items()
        }
        sums = self._without(terms)
        backward = [op for op in self._backward if op not in sums]
        for op in backward:
            gains[op] += [(present[v], self._nbytes(v)) for v in self._reads[op] if v in present]
            gains[op] += [(present[name], _PIN) for name in self._names(op) if name in present]
        for name, own in terms.items():
            for maker in filter(None, map(self._maker, own)):
                gains[maker].append((present.get(name, ()), _PIN))
        falling = _rising(backward, gains, self._crossing(backward), count)
        return stages | {op: count - 1 - stage for op, stage in falling.items()}, terms

    def _terms(self, value: Value) -> list[Value]:
        op = self._makers.get(value)
        if op is None or op.target is not aten.add.Tensor or op.arguments["alpha"] != 1:
            return [value]
        alike = [each for each in op.inputs if (each.shape, each.dtype) == (value.shape, value.dtype)]
        return [term for each in alike for term in self._terms(each)] if len(alike) == 2 else [value]

    def _without(self, terms: Mapping[str, Sequence[Value]]) -> set[Op]:
        """The operations that only sum those terms."""
        outputs = [term for own in terms.values() for term in own]
        return set(self._backward).difference(prune(replace(self.graph, outputs=tuple(outputs))).ops)

    def parts(self, homes: Homes, count: int) -> list[Part]:
        stages, terms = self.stages(homes, count)

        def stage_of(value: Value, otherwise: int) -> int:
            return stages[maker] if (maker := self._maker(value)) else otherwise

        readers: dict[Value, set[int]] = {}
        for op, stage in stages.items():
            for value in self._reads[op]:
                readers.setdefault(value, set()).add(stage)
        parts = []
        for stage in range(count):
            forward, backward = (
                [op for op in ops if stages.get(op) == stage]
                for ops in ([*self._forward, *self._updates], self._backward)
            )
            made = [value for op in (*forward, *backward) for value in op.outputs if value in readers]
            results = [value for value in made if max(readers[value]) > stage]
            results += [value for value in self._results if stage_of(value, count - 1) == stage]
            returned = [value for value in made if min(readers[value]) < stage]
            changed = {n: v for n, v in self._changed.items() if stage_of(v, homes.get(n, 0)) == stage}
            gradients = {}
            for name, every in terms.items():
                if own := [term for term in every if stage_of(term, homes.get(name, 0)) == stage]:
                    gradients[name] = own[0]
                    for term in own[1:]:
                        backward.append(Op(aten.add.Tensor, (gradients[name], term), {}, (replace(term),)))
                        (gradients[name],) = backward[-1].outputs
            bundle = Op(BUNDLE, ([*results, *changed.values()],), {}, (Value("", (), torch.float32),))
            outputs = (*bundle.outputs, *gradients.values(), *returned)
            end = Op(BUNDLE, (list(outputs),), {}, ())  # Only so that the outputs' views are made.
            ops = list(with_views([*forward, bundle, *backward, end], self._free, set()))[:-1]
            inside = {value for op in ops for value in op.outputs}
            needed = dict.fromkeys(v for op in (*ops, end) for v in op.inputs if v not in inside)
            weights = {value: self.graph.weights[value] for value in needed if value in self.graph.weights}
            given = [value for value in needed if value not in weights]
            late = [value for value in given if stage_of(value, 0) > stage]
            inputs = (*(value for value in given if stage_of(value, 0) <= stage), *late)
            graph = Graph(inputs, weights, tuple(ops), outputs)
            parts.append(Part(graph, len(late), (*results,), (*returned,), (*gradients,), (*changed,)))
        return parts


def _rising(
    ops: Sequence[Op], gains: Mapping[Op, _Gains], crossing: Sequence[int], count: int
) -> dict[Op, int]:
    """Stages that never fall, with the least that crosses less the gains. This is Viterbi's algorithm."""
    best, every = np.zeros(count, np.int64), np.arange(count)
    origins = []
    for op, toll in zip(ops, crossing, strict=False):
        lowest = np.minimum.accumulate(best)
        moving = lowest + min(toll, _PIN // 2)
        origins.append(np.where(moving < best, np.maximum.accumulate(every * (best == lowest)), every))
        best = np.minimum(best, moving)
        for stages, gain in gains[op]:
            best[list(stages)] -= min(gain, _PIN)
        best = np.minimum(best - best.min(), _FAR)
    stage, found = int(best.argmin()), []
    for origin in reversed(origins):
        found.append(stage)
        stage = int(origin[stage])
    return dict(zip(ops, reversed(found), strict=True))
