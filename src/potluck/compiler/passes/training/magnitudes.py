"""Bound a tensor's magnitudes, so that it can be scaled into float16's range, in few passes over memory.

A tensor that is scanned for its largest element must first be stored. One whose bound follows from what it
is made of is computed straight into float16. But such a bound is looser, and each octave of that is lost from
float16's range, so a bound multiplies two loose ones at most.
"""

import math
from typing import Any, NamedTuple

import torch

from potluck.compiler.passes.attention.fuse import SOFTMAXES
from potluck.ir.builder import VIEWS, Builder
from potluck.ir.ops import Op, Value, aten

Magnitude = Value | float  # A value has no axes.

_DEEPEST = 12  # Operations that are followed back.
_MOST = 2  # Loose factors in a bound, and tensors that are scanned for one.
_TIMES, _SUMS = (aten.mul.Tensor, aten.mul.Scalar), (aten.add.Tensor, aten.sub.Tensor)
_WITHIN_ONE = (aten.sin.default, aten.cos.default, aten.tanh.default, aten.sigmoid.default)
# How many times larger than its first argument each operation's result can be.
_GAINS: dict[Any, float] = dict.fromkeys(
    [
        *VIEWS,
        aten.neg.default,
        aten._to_copy.default,
        aten.relu.default,
        aten.silu.default,
        aten.gelu.default,
    ],
    1,
)
_GAINS[aten.silu_backward.default] = 1.1


class _Bound(NamedTuple):
    most: Magnitude
    loose: int = 0  # How many of its factors may be far from their largest where the others are at theirs.
    scanned: frozenset[Value] = frozenset()


class Magnitudes:
    """For one builder's values."""

    def __init__(self, builder: Builder) -> None:
        self.products: set[Value] = set()  # Results of products. They are in memory, so scans start at them.
        self.known: dict[Value, Magnitude] = {}
        self._builder = builder

    def of(self, x: Value) -> Magnitude:
        """At least the largest magnitude in x."""
        bound = self._bound(x, _DEEPEST)
        if bound and (isinstance(bound.most, Value) or (bound.most and not bound.loose)):
            return bound.most
        while (op := self._builder.maker.get(x)) and op.target in (aten.view.default, aten.permute.default):
            x = op.args[0]
        return self._scan(x)

    def _scan(self, x: Value) -> Value:
        sizes = self._builder.one(aten.abs.default, (self._builder.view(x, [x.numel]),), [x.numel], x.dtype)
        return self._builder.cast(
            self._builder.one(aten.amax.default, (sizes, [0]), (), x.dtype), torch.float32
        )

    def _bound(self, x: Any, depth: int) -> _Bound | None:
        if not isinstance(x, Value):
            return _Bound(abs(x)) if type(x) in (int, float) else None
        if x in self.known:
            return _Bound(self.known[x], 1)
        if x in self.products:
            return _Bound(self._scan(x), 1, frozenset([x]))
        if (fixed := self._fixed(x)) is not None:
            return _Bound(fixed)
        if (op := self._builder.maker.get(x)) is None or not depth or not x.dtype.is_floating_point:
            return None
        if op.target in _WITHIN_ONE:
            return _Bound(1.0, 1)
        if op.target in _GAINS:
            return self._joined(
                aten.mul.Tensor, self._bound(op.args[0], depth - 1), _Bound(_GAINS[op.target])
            )
        if op.target in _TIMES:
            for fixed_part, other in (op.args, op.args[::-1]):
                small = isinstance(other, Value) and other.shape != x.shape and other.dtype == x.dtype
                if small and (fixed := self._fixed(fixed_part)) is not None:
                    return self._joined(aten.mul.Tensor, _Bound(self._scan(other), 1), _Bound(fixed))
        if op.target in (*_TIMES, *_SUMS) and not op.kwargs:
            target, parts = aten.mul.Tensor if op.target in _TIMES else aten.add.Tensor, op.args
        elif op.target is aten.cat.default:
            target, parts = aten.add.Tensor, op.inputs
        else:
            return None
        total = self._bound(parts[0], depth - 1)
        for part in parts[1:]:
            total = total and self._joined(target, total, self._bound(part, depth - 1))
        return total

    def _joined(self, target: Any, a: _Bound | None, b: _Bound | None) -> _Bound | None:
        """The bound of a sum, or of a product."""
        if not (a and b):
            return None
        adds, scanned = target is aten.add.Tensor, a.scanned | b.scanned
        loose = max(a.loose, b.loose) if adds else a.loose + b.loose
        most: Magnitude
        if isinstance(a.most, Value) or isinstance(b.most, Value):
            first, second = (a.most, b.most) if isinstance(a.most, Value) else (b.most, a.most)
            same = second == 1 and not adds
            most = first if same else self._builder.one(target, (first, second), (), torch.float32)
        else:
            most = a.most + b.most if adds else a.most * b.most
        return _Bound(most, loose, scanned) if max(loose, len(scanned)) <= _MOST else None

    def _fixed(self, x: Any) -> float | None:
        """A bound that needs no scan, and that the largest element is never far from."""
        op = self._builder.maker.get(x) if isinstance(x, Value) else None
        if isinstance(x, Value) and (x.dtype == torch.bool or (op and op.target in SOFTMAXES)):
            return 1.0
        if op and op.target is aten.clamp.default and op.args[1:] == (-1, 1):
            return 1.0
        normal = op and op.target is aten.mul.Tensor and self._is_normalized(op)
        return math.sqrt(x.shape[-1]) if normal else None

    def _is_normalized(self, op: Op) -> bool:
        """Whether the operation is x * rsqrt(mean(x ** 2, -1) + eps)."""
        x, value = op.args
        steps = []
        for target in (aten.rsqrt.default, aten.add.Tensor, aten.mean.dim, aten.pow.Tensor_Scalar):
            step = self._builder.maker.get(value) if isinstance(value, Value) else None
            if not (step and step.target is target and not step.kwargs):
                return False
            value, *others = step.args
            steps.append(others)
        _, (eps,), mean, power = steps
        positive = type(eps) is float and eps >= 0
        return value is x and positive and (mean, power) == ([[-1], True], [2]) and type(x.shape[-1]) is int
