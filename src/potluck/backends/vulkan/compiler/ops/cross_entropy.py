"""`linear_cross_entropy`, as a sweep over pieces of the classes.

The scored rows are moved to the front, and products skip the tiles beyond them. What those leave unwritten
may be anything, so it is never summed over rows, and only scored rows are moved back.

The forward sweep keeps a running log-sum-exp, and beside it the probabilities times the weight, as attention
does with its values. So one unpacking of each piece and one product for its logits serve loss and gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch

from potluck.backends.blocks import LARGEST_OPERAND
from potluck.backends.vulkan.compiler.matmul import Product
from potluck.backends.vulkan.compiler.nodes import (
    Node,
    arithmetic,
    checked,
    compare,
    constant,
    coordinate,
    gather,
    node,
    real,
    reduce,
    require,
    scatter,
    where,
)
from potluck.backends.vulkan.compiler.ops.quantized import unpacked
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.backends.vulkan.compiler.views import View
from potluck.ir.ops import Value
from potluck.weights.cross_entropy import pieces_of

_LOWEST = torch.finfo(torch.float32).min


def _stored(x: Node) -> Node:
    """Computed now, so that what it is made of can go."""
    return node("dense", [x], x.shape, x.dtype)


class _Sweep:
    def __init__(
        self,
        inputs: Sequence[Node],
        weights: Sequence[Node],
        formats: Sequence[str],
        scales: Sequence[Node | None],
        bias: Node | None,
        cap: float,
        labels: Node,
        ignored: int,
    ) -> None:
        require(all(x.is_float and x.count for x in inputs))
        (self.rows,), self.classes = labels.shape, weights[0].shape[0]
        self.weights, self.formats, self.scales, self.bias, self.cap = weights, formats, scales, bias, cap
        self._scored = compare("NE", labels, ignored)
        seen = node("scan", [self._scored.to(torch.int32)], labels.shape, torch.int32, (0, False))
        self._count, row = seen.slice(0, self.rows - 1, 1), coordinate(labels.shape, 0)
        self._places = _stored(where(self._scored, seen - 1, self._count + row - seen).retype(torch.int32))
        self._sources = scatter(constant(0, torch.int32, labels.shape), [self._places], row)
        self.live = _stored((row < self._count).reshape([self.rows, 1]))
        labels = checked(where(self._scored, labels, 0), self.classes, negative=False).retype(torch.int32)
        self.labels, self.inputs = self.to_front(labels), list(map(self.to_front, inputs))

    def to_front(self, x: Node) -> Node:
        """[rows, width], with zeros after the scored rows."""
        return _stored(where(self.live, self._rows_of(x, self._sources), 0).retype(x.dtype))

    def back(self, x: Node) -> Node:
        return where(self._scored.reshape([self.rows, 1]), self._rows_of(x, self._places), 0.0)

    def _rows_of(self, x: Node, index: Node) -> Node:
        x = x.reshape([self.rows, 1]) if x.rank == 1 else x
        return gather(x, [index.reshape([self.rows, 1]), coordinate((self.rows, x.shape[1]), 1)])

    def matrix(self, term: int, rows: Node) -> Node:
        """Some rows of a term's weight, as numbers."""
        return unpacked(rows, form, self.inputs[term].dtype) if (form := self.formats[term]) else rows

    def product(self, a: Node, b: Node, over_rows: bool = False) -> Node:
        """a [M, K] by b [N, K], where the rows are M, or else K."""

        def kernel(left: View, right: View, count: View) -> Product:
            operands = left.expand((1, 1, *left.shape)), right.expand((1, 1, *right.shape))
            half = left.dtype.itemsize == right.dtype.itemsize == 2
            return Product(operands, half=half, needed=count, needed_of_k=over_rows)

        return node("kernel", [a, b, self._count], (a.shape[0], b.shape[0]), torch.float32, kernel)

    def piece(self, start: int, size: int) -> tuple[list[Node], Node]:
        """These classes' rows of each weight, and their logits, less any factor of the cap."""
        matrices = [self.matrix(i, weight.slice(0, start, size)) for i, weight in enumerate(self.weights)]
        z = self.bias and self.bias.slice(0, start, size)
        for x, matrix, scale in zip(self.inputs, matrices, self.scales, strict=True):
            term = self.product(x, matrix) * (scale or 1)
            z = term + z if z else term
        assert z
        return matrices, _stored(real("TANH", z) if self.cap else z)

    def logits(self, piece: Node) -> Node:
        return piece * self.cap if self.cap else piece

    def through_cap(self, d: Node, piece: Node) -> Node:
        """A gradient for the logits as one for z, less the factor of the cap."""
        return d * (1.0 - piece * piece) if self.cap else d

    def is_label(self, start: int, size: int) -> Node:
        return compare("EQ", coordinate((self.rows, size), 1), self.labels - start)


@rule("potluck.linear_cross_entropy")
def linear_cross_entropy(out: Value, *arguments: Any) -> tuple[Node, ...]:
    *layer, sums, slopes = arguments
    sweep = _Sweep(*layer)
    column, dtype = (sweep.rows, 1), sweep.inputs[0].dtype
    top = LARGEST_OPERAND.get(dtype, 1)
    normalizer = constant(_LOWEST, torch.float32, column)
    chosen = total = constant(0, torch.float32, column)
    others: Node | None = None  # The probabilities of all but the label, times their rows of the weight.
    for start, size in pieces_of(sweep.classes):
        matrices, piece = sweep.piece(start, size)
        at = sweep.labels - start
        inside = arithmetic("MIN", arithmetic("MAX", at, 0), size - 1)
        chosen = _stored(
            where(compare("EQ", at, inside), gather(piece, [coordinate(column, 0), inside]), chosen)
        )
        before, largest = normalizer, arithmetic("MAX", reduce("MAX", sweep.logits(piece), [1]), normalizer)
        terms = reduce("ADD", real("EXP", sweep.logits(piece) - largest), [1]) + real("EXP", before - largest)
        normalizer = _stored(largest + real("LOG", terms))
        if sums:
            total = _stored(total + reduce("ADD", sweep.logits(piece), [1]))
        if slopes:
            chances = sweep.through_cap(real("EXP", sweep.logits(piece) - normalizer), piece)
            chances = (where(sweep.is_label(start, size), 0.0, chances) * top).retype(dtype)
            own = sweep.product(chances, matrices[0].swap(0, 1))
            others = _stored(own + others * real("EXP", before - normalizer) if others else own)
    log = sweep.logits(chosen) - normalizer
    columns = [log, normalizer, *[total - normalizer * sweep.classes] * sums]
    results = [sweep.back(x).reshape(out.shape) for x in columns]
    if others:
        weight = sweep.weights[0]
        rows = gather(weight, [sweep.labels, coordinate((sweep.rows, weight.shape[1]), 1)])
        own = sweep.matrix(0, rows) * sweep.through_cap(1.0 - real("EXP", log), chosen)
        results.append(sweep.back((own - others * (1 / top)) * (sweep.cap or 1)))
    return tuple(results)


@rule("potluck.linear_cross_entropy_backward")
def linear_cross_entropy_backward(out: Value, *arguments: Any) -> tuple[Node, ...]:
    *layer, normalizer, grad, of_sums, wanted, factors, dtypes = arguments
    sweep = _Sweep(*layer)
    terms, unit = len(sweep.inputs), None
    normalizer, grad, of_sums = (x and sweep.to_front(x) for x in (normalizer, grad, of_sums))
    if tops := [LARGEST_OPERAND[x.dtype] for x in sweep.inputs if x.dtype.itemsize == 2]:
        bound = real("ABS", grad) + real("ABS", of_sums) * sweep.classes if of_sums else real("ABS", grad)
        unit = _stored(arithmetic("MAX", reduce("MAX", bound, [0]) * (1 / min(tops)), 2.0**-126))
        grad, of_sums = (x and _stored(x / unit) for x in (grad, of_sums))

    def finished(place: int, x: Node) -> Node:
        at = wanted.index(place)
        return (x * (unit or 1) * (sweep.cap or 1) * (factors[at] or 1)).retype(dtypes[at])

    parts: dict[int, list[Node]] = {place: [] for place in wanted}
    for start, size in pieces_of(sweep.classes):
        matrices, piece = sweep.piece(start, size)
        chances = real("EXP", sweep.logits(piece) - normalizer)
        d = grad * (sweep.is_label(start, size) - chances)
        d = d + of_sums * (1.0 - chances * sweep.classes) if of_sums else d
        d = where(sweep.live, sweep.through_cap(d, piece), 0.0)
        operands = {dtype: _stored(d.retype(dtype)) for dtype in dict.fromkeys(x.dtype for x in sweep.inputs)}
        for place, own in parts.items():
            x = sweep.inputs[place % terms]
            if place < terms:
                product = sweep.product(operands[x.dtype], matrices[place].swap(0, 1))
                own[:] = [_stored(product + own[0] if own else product)]
            elif place < 2 * terms:
                product = sweep.product(operands[x.dtype].swap(0, 1), x.swap(0, 1), over_rows=True)
                own.append(finished(place, product))
            else:
                own.append(finished(place, reduce("ADD", operands[x.dtype], [0])).reshape([size]))
    return tuple(
        finished(place, sweep.back(own[0]))
        if place < terms
        else node("assemble", own, (sweep.classes, *own[0].shape[1:]), own[0].dtype)
        for place, own in parts.items()
    )
