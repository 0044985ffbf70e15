"""`linear_cross_entropy` in torch calls, as a sweep over pieces of the classes.

The forward sweep keeps a running log-sum-exp, and beside it the probabilities times the weight, as attention
does with its values. The CPU computes only the scored rows. A CUDA graph's sizes are fixed, so it takes all.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from potluck.backends.blocks import LARGEST_OPERAND
from potluck.backends.torch.products import product, unpacked
from potluck.ir.ops import Op
from potluck.weights.cross_entropy import CROSS_ENTROPIES, gradient_shapes, pieces_of

_LOWEST = torch.finfo(torch.float32).min
_HALF_TOP = LARGEST_OPERAND[torch.float16]


def _skips_rows(device: torch.device) -> bool:
    return device.type == "cpu"


class _Sweep:
    def __init__(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        formats: Sequence[str],
        scales: Sequence[Tensor | None],
        bias: Tensor | None,
        cap: float,
        labels: Tensor,
        ignored: int,
    ) -> None:
        self.weights, self.formats, self.scales, self.bias, self.cap = weights, formats, scales, bias, cap
        self.classes, self._scored = len(weights[0]), (labels != ignored)[:, None]
        self._taken = self._scored.nonzero()[:, 0] if _skips_rows(labels.device) else None
        # Gathering checks that each label is a class.
        labels = torch.arange(self.classes, device=labels.device).gather(0, labels * self._scored[:, 0])
        self.labels, self.inputs = self.taken(labels), list(map(self.taken, inputs))

    def taken(self, x: Tensor, fill: float = 0) -> Tensor:
        """[rows, width]: the scored rows alone, or with `fill` for the others."""
        x = x[:, None] if x.ndim == 1 else x
        return x.where(self._scored, fill) if self._taken is None else x[self._taken]

    def back(self, x: Tensor) -> Tensor:
        if self._taken is None:
            return x.masked_fill_(~self._scored, 0)
        return x.new_zeros(len(self._scored), x.shape[1]).index_copy_(0, self._taken, x)

    def matrix(self, term: int, rows: Tensor) -> Tensor:
        dtype, form = self.inputs[term].dtype, self.formats[term]
        return unpacked(rows, form, dtype) if form else rows.to(dtype)

    def piece(self, start: int, size: int) -> tuple[list[Tensor], Tensor, Tensor | None]:
        """These classes' rows of each weight, their logits, and with a cap the derivative of its tanh."""
        matrices = [self.matrix(i, weight[start : start + size]) for i, weight in enumerate(self.weights)]
        z = None
        for x, matrix, scale in zip(self.inputs, matrices, self.scales, strict=True):
            term = product(x, matrix.T) if scale is None else product(x, matrix.T).mul_(scale)
            z = term if z is None else z.add_(term)
        assert z is not None
        z = z if self.bias is None else z.add_(self.bias[start : start + size])
        if not self.cap:
            return matrices, z, None
        gains = z.tanh_().square().neg_().add_(1)
        return matrices, z.mul_(self.cap), gains

    def label_in(self, start: int, size: int) -> tuple[Tensor, Tensor]:
        """The nearest place in the piece to each row's label, and whether that is the label's."""
        at = self.labels - start
        nearest = at.clamp(0, size - 1)
        return nearest, nearest == at


def linear_cross_entropy(*arguments: Any) -> list[Tensor]:
    *layer, sums, slopes = arguments
    sweep = _Sweep(*layer)
    x = sweep.inputs[0]
    top = _HALF_TOP if x.dtype == torch.float16 else 1.0
    chosen, terms, total = x.new_zeros(3, len(x), 1, dtype=torch.float32)
    largest = torch.full_like(chosen, _LOWEST)
    # The exponentials of all but the label, times their rows of the weight.
    others = x.new_zeros(x.shape if slopes else 0, dtype=torch.float32)
    for start, size in pieces_of(sweep.classes):
        matrices, logits, gains = sweep.piece(start, size)
        at, here = sweep.label_in(start, size)
        chosen = logits.gather(1, at).where(here, chosen)
        total = total + logits.sum(1, keepdim=True) if sums else total
        before, largest = largest, logits.amax(1, keepdim=True).maximum(largest)
        shrink, chances = (before - largest).exp_(), logits.sub_(largest).exp_()
        terms = torch.addcmul(chances.sum(1, keepdim=True), terms, shrink)
        if slopes:
            chances.scatter_(1, at, chances.gather(1, at).masked_fill_(here, 0))
            chances = chances if gains is None else chances.mul_(gains)
            chances = (chances if top == 1 else chances.mul_(top)).to(x.dtype)
            torch.addcmul(product(chances, matrices[0]), others, shrink, out=others)
        del matrices, logits, gains, chances  # Before the next piece's are made.
    normalizer = largest + terms.log()
    log = chosen - normalizer
    columns = [log, normalizer, *[total - normalizer * sweep.classes] * sums]
    results = [sweep.back(column.clone())[:, 0] for column in columns]
    if slopes:
        cap, missing = sweep.cap or 1.0, -log.expm1()
        missing = missing * (1 - (chosen / cap) ** 2) if sweep.cap else missing
        rows = sweep.matrix(0, sweep.weights[0][sweep.labels[:, 0]])
        results.append(sweep.back(others.mul_(-cap / top / terms).addcmul_(rows, missing * cap)))
    return results


def linear_cross_entropy_backward(*arguments: Any) -> list[Tensor]:
    *layer, normalizer, grad, of_sums, wanted, factors, dtypes = arguments
    sweep = _Sweep(*layer)
    inputs, terms, cap = sweep.inputs, len(sweep.inputs), sweep.cap or 1.0
    normalizer, grad = sweep.taken(normalizer, torch.inf), sweep.taken(grad) * cap
    even = None if of_sums is None else sweep.taken(of_sums) * cap
    slope, unit = -grad if even is None else -grad - even * sweep.classes, None
    if len(grad) and any(x.dtype == torch.float16 for x in inputs):
        unit = ((slope.abs() + grad.abs()).amax() / _HALF_TOP).clamp(min=2.0**-126)
        grad, slope, even = grad / unit, slope / unit, None if even is None else even / unit
    units = {
        place: [x for x in (unit, own) if x is not None] for place, own in zip(wanted, factors, strict=True)
    }
    shapes = gradient_shapes([x.shape for x in inputs], sweep.classes)
    results = {
        place: grad.new_zeros(shapes[place]) if place < terms else grad.new_empty(shapes[place], dtype=dtype)
        for place, dtype in zip(wanted, dtypes, strict=True)
    }
    for start, size in pieces_of(sweep.classes):
        matrices, d, gains = sweep.piece(start, size)
        at, here = sweep.label_in(start, size)
        d.sub_(normalizer).exp_().mul_(slope).scatter_add_(1, at, grad * here)
        d = d if even is None else d.add_(even)
        d = d if gains is None else d.mul_(gains)
        operands = {dtype: d.to(dtype) for dtype in {x.dtype for x in inputs}}
        for place, result in results.items():
            x = inputs[place % terms]
            if place < terms:
                result.add_(product(operands[x.dtype], matrices[place]))
            else:
                part = product(operands[x.dtype].T, x) if place < 2 * terms else d.sum(0)
                result[start : start + size] = reduce(Tensor.mul_, units[place], part)
        del matrices, d, gains, operands
    return [
        sweep.back(reduce(Tensor.mul_, units[place], result)).to(dtype) if place < terms else result
        for (place, result), dtype in zip(results.items(), dtypes, strict=True)
    ]


def logits_bytes(op: Op) -> int:
    """Of one piece of either sweep. 0 for any other operation."""
    if op.target not in CROSS_ENTROPIES:
        return 0
    inputs, weights, *_ = op.args
    return 4 * inputs[0].shape[0] * pieces_of(weights[0].shape[0])[0][1]


def sweep_bytes(op: Op) -> int:
    """A bound on what either sweep holds beside its arguments and its results. 0 for any other operation."""
    if op.target not in CROSS_ENTROPIES:
        return 0
    inputs, weights, *_ = op.args
    (rows, _), (_, size) = inputs[0].shape, pieces_of(weights[0].shape[0])[0]
    width, item = sum(x.shape[1] for x in inputs), inputs[0].dtype.itemsize
    # Beside a piece's logits: a narrow copy, the cap's derivatives, and another term.
    logits = 4 + (item if item < 4 else 0) + 4 * bool(op.arguments["cap"]) + 4 * (len(inputs) > 1)
    return rows * size * logits + size * width * (4 + 2 * item) + rows * width * (8 + 2 * item) + 128 * rows
