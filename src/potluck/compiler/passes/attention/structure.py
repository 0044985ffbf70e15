"""Prove, from the operations that make a mask, that each query sees one span of keys, less any padding.

A mask is taken apart into conditions that must all hold. One that is the same for all queries is padding.
One that compares something which rises from key to key with something of the query's is solved for the key.
No step depends on the values of the inputs. All that is built here has one number for each query or key.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from potluck import torch_private
from potluck.compiler.passes.attention import spelled
from potluck.ir.builder import Builder
from potluck.ir.ops import Op, Value, aten

_HEADS, _QUERIES, _KEYS = 1, 2, 3  # Axes of the scores.
_AND, _OR = ("bitwise_and", "__and__", "logical_and"), ("bitwise_or", "__or__", "logical_or")
_NEGATED = {"ge": "lt", "gt": "le", "le": "gt", "lt": "ge", "eq": "ne", "ne": "eq"}
_SWAPPED = {"ge": "le", "gt": "lt", "le": "ge", "lt": "gt", "eq": "eq", "ne": "ne"}
_ELEMENTWISE = {*_AND, *_OR, *_NEGATED, "logical_not", "bitwise_not", "_to_copy", "where", "add", "sub"}
_FAR = 1 << 62
_INTEGERS = (torch.int32, torch.int64)


class Structure(NamedTuple):
    spans: Value | None  # As `potluck.attention` takes them.
    real: Value | None  # True for the keys that are no padding. It and `bias` have one row for all queries.
    bias: Value | None
    finite: int  # How many of the mask's terms hide keys, or 0 if all of them do so by -inf.


class _Term(NamedTuple):
    """A tensor or a number, and the axis of the scores that each of its axes runs along, if it is long."""

    item: Any
    axes: tuple[int | None, ...] = ()


class _Unknown(Exception):
    """The mask may be anything."""


def structure(builder: Builder, mask: Value, queries: int, keys: int) -> Structure | None:
    """`mask` is one of the builder's values, and broadcasts to the scores."""
    try:
        return _Proof(builder, queries, keys).of(mask)
    except _Unknown:
        return None


def apply(builder: Builder, target: Any, *arguments: Any, dtype: torch.dtype | None = None) -> Value:
    """An element-wise operation on values of one rank, in the last one's dtype unless another is given."""
    values = [each for each in arguments if isinstance(each, Value)]
    return builder.one(target, arguments, _broadcast(*values), dtype or values[-1].dtype)


def full(builder: Builder, shape: tuple[int, ...], number: Any, dtype: torch.dtype) -> Value:
    return builder.emit(aten.full.default, (list(shape), number), {"dtype": dtype}, [(shape, dtype)])[0]


def _broadcast(*values: Value) -> list[int]:
    axes = zip(*(value.shape for value in values), strict=True)
    return [next((size for size in sizes if size != 1), 1) for sizes in axes]


def _name(op: Op | None) -> str:
    return torch_private.op_name(op.target) if op and getattr(op.target, "namespace", "") == "aten" else ""


def _within(outer: _Term, item: Any) -> _Term:
    """An argument of the element-wise operation that made `outer`."""
    if not isinstance(item, Value):
        return _Term(item)
    axes = outer.axes[len(outer.axes) - len(item.shape) :]
    return _Term(item, tuple(None if n == 1 else axis for axis, n in zip(axes, item.shape, strict=True)))


class _Proof:
    def __init__(self, builder: Builder, queries: int, keys: int) -> None:
        self._builder, self._sizes = builder, {_QUERIES: queries, _KEYS: keys}
        self._firsts: list[Value] = []
        self._stops: list[Value] = []
        self._real: list[Value] = []
        self._biases: list[Value] = []
        self._fills: list[float | None] = []  # Of the terms that hide keys.
        self._comparisons: list[tuple[_Term, str, _Term]] = []  # What depends on the key comes first.
        self._counting: dict[_Term, _Term] = {}  # What rises by 1 over the keys seen, and it at the query.

    def of(self, mask: Value) -> Structure:
        whole = _within(_Term(None, (0, 1, 2, 3)), mask)
        self._holds(whole, True) if mask.dtype == torch.bool else self._added(whole, mask.dtype)
        for comparison in self._comparisons:
            self._note_documents(*comparison)
        for keyed, relation, other in self._comparisons:
            # A model may say "no limit" by the largest integer, to which nothing can be added.
            limit = self._apply(aten.clamp.default, self._integer(other), -_FAR, _FAR)
            self._solve(keyed, relation, limit)
        real, bias = (
            functools.reduce(functools.partial(self._apply, target), values) if values else None
            for target, values in ((aten.logical_and.default, self._real), (aten.add.Tensor, self._biases))
        )
        finite = len(self._fills) * any(fill != -math.inf for fill in self._fills)
        return Structure(self._spans() if self._firsts or self._stops else None, real, bias, finite)

    def _spans(self) -> Value:
        builder, keys = self._builder, self._constant(self._sizes[_KEYS])
        first = functools.reduce(self._larger, self._firsts, self._constant(0))
        first = self._smaller(first, keys)
        stop = self._larger(functools.reduce(self._smaller, self._stops, keys), first)
        if stop.shape[_HEADS] != 1:
            raise _Unknown
        shape = (stop.shape[0], 1, self._sizes[_QUERIES], 1)
        ends = [builder.expand(builder.cast(end, torch.int32), shape) for end in (first, stop)]
        return builder.view(builder.cat(ends, 3), (shape[0], shape[2], 2))

    def _added(self, term: _Term, dtype: torch.dtype) -> None:
        """Take in a term that is added to the scores."""
        term, op = self._bare(term)
        name, makers = _name(op), self._builder.maker
        if spelled.number(makers, term.item) == 0:
            return
        if op and (chosen := spelled.choice(makers, op)) and self._hides(chosen.fill, term):
            self._holds(_within(term, chosen.condition), chosen.when)
            self._added(_within(term, chosen.source), dtype)
        elif not (isinstance(term.item, Value) and term.item.dtype.is_floating_point):
            raise _Unknown
        elif _QUERIES not in term.axes:
            self._biases.append(self._builder.cast(self._placed(term), dtype))
        elif op and name in ("tril", "triu") and self._hides(spelled.number(makers, op.args[0]), term):
            self._triangle(term, op, False)
        elif op and name in ("add", "_to_copy") and op.kwargs.get("alpha", 1) == 1:
            for each in op.args:
                self._added(_within(term, each), dtype)
        else:
            raise _Unknown

    def _hides(self, fill: float | None, term: _Term) -> bool:
        dtype = term.item.dtype
        hides = fill is not None and dtype.is_floating_point and fill <= spelled.hiding_limit(dtype)
        self._fills += [fill] * hides
        return hides

    def _holds(self, term: _Term, wanted: bool) -> None:
        """Take in the condition that a term is not zero, or unless `wanted`, that it is."""
        term, op = self._bare(term)
        name, number = _name(op), functools.partial(spelled.number, self._builder.maker)
        given = [_within(term, each) for each in op.args] if op and name in _ELEMENTWISE else []
        if (constant := number(term.item)) is not None and bool(constant) == wanted:
            return
        if name == "ge" and wanted and number(given[1].item) == 0 and self._start(given[0]) == 0:
            return  # That is how transformers says that every query sees every key.
        if not {_QUERIES, _KEYS}.issubset(term.axes):
            self._one_sided(term, wanted)
        elif op is None:
            raise _Unknown
        elif name in (_AND if wanted else _OR) and term.item.dtype == torch.bool:
            for each in given:
                self._holds(each, wanted)
        elif name in ("logical_not", "bitwise_not") and term.item.dtype == torch.bool:
            self._holds(given[0], not wanted)
        elif name == "_to_copy" and torch.bool in (term.item.dtype, op.args[0].dtype):
            self._holds(given[0], wanted)
        elif name == "where" and {number(each.item) == 0 for each in given[1:]} == {False, True}:
            if None in (branches := [number(each.item) for each in given[1:]]):
                raise _Unknown
            self._holds(given[0], wanted == bool(branches[0]))
        elif name in ("tril", "triu") and (wanted or number(op.args[0])):
            self._holds(_within(term, op.args[0]), True)
            self._triangle(term, op, wanted)
        elif name in ("eq", "ne") and number(op.args[1]) == 0 and op.args[0].dtype not in _INTEGERS:
            self._holds(given[0], wanted == (name == "ne"))
        elif name in _NEGATED:
            (left, _), (right, _) = map(self._bare, given)
            relation = name if wanted else _NEGATED[name]
            keyed = _KEYS in left.axes
            self._comparisons.append((left, relation, right) if keyed else (right, _SWAPPED[relation], left))
        else:
            raise _Unknown

    def _one_sided(self, term: _Term, wanted: bool) -> None:
        if not isinstance(term.item, Value):
            raise _Unknown
        seen = self._builder.cast(self._placed(term), torch.bool)
        seen = seen if wanted else self._apply(aten.logical_not.default, seen)
        if _QUERIES in term.axes:
            self._stops.append(
                self._apply(aten.where.self, seen, *map(self._constant, (self._sizes[_KEYS], 0)))
            )
        else:
            self._real.append(seen)

    def _triangle(self, term: _Term, op: Op, inside: bool) -> None:
        if term.axes[-2:] != (_QUERIES, _KEYS):
            raise _Unknown
        lower = _name(op) == "tril"
        edge = self._plus(self._places(_QUERIES), op.arguments["diagonal"] + int(lower))
        (self._stops if lower == inside else self._firsts).append(edge)

    def _note_documents(self, keyed: _Term, relation: str, other: _Term) -> None:
        """Packed documents are numbered by counting where the positions do not rise by 1.

        So if a query sees only its own document, the positions of its keys are as far apart as the keys.
        """
        at_query = tuple(_QUERIES if axis == _KEYS else axis for axis in keyed.axes)
        starts = self._counted(keyed) if relation == "eq" and other == (keyed.item, at_query) else None
        test = starts and self._builder.maker.get(starts)
        if not (test and test.target is aten.ne.Scalar and test.args[1] == 1 and keyed.axes[-1] == _KEYS):
            return
        if positions := self._differenced(test.args[0]):
            self._counting[self._bare(_Term(positions, keyed.axes))[0]] = _Term(positions, at_query)

    def _differenced(self, steps: Value) -> Value | None:
        """The x for which `steps[..., i]` is `x[..., i] - x[..., i - 1]`, at each i but the first."""
        makers, last, length = self._builder.maker, len(steps.shape) - 1, steps.shape[-1]
        if (op := makers.get(steps)) is None:
            return None
        if op.target is aten.diff.default:
            x, times, axis, _, appended = op.arguments.values()
            return (
                x if (times, axis % (last + 1), appended, x.shape) == (1, last, None, steps.shape) else None
            )
        slices = [makers.get(value) for value in op.inputs] if _name(op) == "sub" and not op.kwargs else []
        bounds = [each.args[1:] for each in slices if each and each.target is aten.slice.Tensor]
        if bounds != [(last, 1, length + 1, 1), (last, 0, length, 1)]:
            return None
        joined, *others = {each.args[0] for each in slices if each}
        cat = None if others else makers.get(joined)
        if not (cat and cat.target is aten.cat.default and joined.shape[-1] == length + 1):
            return None
        return cat.inputs[-1] if cat.inputs[-1].shape == steps.shape else None

    def _counted(self, term: _Term) -> Value | None:
        """The booleans that a term counts from key to key."""
        op = self._builder.maker.get(term.item)
        if not (op and op.target is aten.cumsum.default and term.axes[op.args[1]] == _KEYS):
            return None
        return op.args[0] if op.args[0].dtype == torch.bool and term.item.dtype == torch.int64 else None

    def _solve(self, keyed: _Term, relation: str, limit: Value) -> None:
        keyed, op = self._bare(keyed)
        above = self._plus(limit, 1) if relation in ("gt", "le", "eq") else limit
        if relation == "ne":
            raise _Unknown
        if op and _name(op) == "abs" and relation in ("le", "lt"):
            self._solve(_within(keyed, op.args[0]), relation, limit)
            self._solve(_within(keyed, op.args[0]), _SWAPPED[relation], self._apply(aten.neg.default, limit))
        elif relation == "eq":
            self._at_least(keyed, limit, True)
            self._at_least(keyed, above, False)
        else:
            self._at_least(keyed, above, relation in ("ge", "gt"))

    def _at_least(self, term: _Term, least: Value, wanted: bool) -> None:
        """Take in the condition that a term is `least` or more, or unless `wanted`, that it is less."""
        term, op = self._bare(term)
        if _KEYS not in term.axes or term.item.dtype not in _INTEGERS:
            raise _Unknown
        name, ends = _name(op), self._firsts if wanted else self._stops
        given = [self._bare(_within(term, x))[0] for x in op.args] if op and name in _ELEMENTWISE else []
        if (start := self._start(term)) is not None:
            ends.append(self._plus(least, -start))
        elif term in self._counting:
            ahead = self._apply(aten.sub.Tensor, least, self._integer(self._counting[term]))
            ends.append(self._apply(aten.add.Tensor, self._places(_QUERIES), ahead))
        elif steps := self._counted(term):
            ends.append(self._search(self._placed(term), self._placed(_Term(steps, term.axes)), least))
        elif op is None or op.kwargs.get("alpha", 1) != 1:
            raise _Unknown
        elif name == "add" and len(given) == 2:
            keyed, other = given if _KEYS in given[0].axes else given[::-1]
            self._at_least(keyed, self._apply(aten.sub.Tensor, least, self._integer(other)), wanted)
        elif name == "sub" and len(given) == 2 and _KEYS in given[0].axes:
            self._at_least(given[0], self._apply(aten.add.Tensor, least, self._integer(given[1])), wanted)
        elif name == "sub" and len(given) == 2:
            most = self._apply(aten.sub.Tensor, self._integer(given[0]), least)
            self._at_least(given[1], self._plus(most, 1), not wanted)
        elif name == "floor_divide" or op.kwargs.get("rounding_mode") == "floor":
            if type(divisor := op.args[1]) is not int or divisor < 1:
                raise _Unknown
            self._at_least(_within(term, op.args[0]), self._apply(aten.mul.Tensor, least, divisor), wanted)
        else:
            raise _Unknown

    def _search(self, counts: Value, steps: Value, least: Value) -> Value:
        """The first key at which `counts`, the running sum of `steps`, is `least` or more."""
        builder, keys, outer = self._builder, self._sizes[_KEYS], counts.shape[:2]
        if counts.shape[_QUERIES] != 1:
            raise _Unknown
        # Entry n of the table is the key of the n-th step. All other keys are written to entry 0.
        entries = self._apply(aten.where.self, steps, counts, self._constant(0))
        table = full(builder, (*outer, 1, keys + 2), keys, torch.int64)
        written = (table, _KEYS, entries, builder.expand(self._places(_KEYS), entries.shape))
        table = builder.view(
            builder.one(aten.scatter.src, written, table.shape, table.dtype), (*outer, keys + 2, 1)
        )
        entry = self._smaller(self._larger(least, self._constant(0)), self._constant(keys + 1))
        shape = (*_broadcast(counts, entry)[:3], 1)
        arguments = (builder.expand(table, (*shape[:2], keys + 2, 1)), _QUERIES, builder.expand(entry, shape))
        found = builder.one(aten.gather.default, arguments, shape, table.dtype)
        return self._apply(aten.where.self, builder.cast(entry, torch.bool), found, self._constant(0))

    def _bare(self, term: _Term) -> tuple[_Term, Op | None]:
        """The term before the operations that changed none of its numbers, and what made it."""
        while op := self._builder.maker.get(term.item) if isinstance(term.item, Value) else None:
            x: Any = op.args[0] if op.args else None
            if op.target is aten.expand.default or (op.target is aten.add.Tensor and _adds_nothing(op)):
                term = _within(term, x)
            elif op.target is aten.permute.default:
                term = _Term(x, tuple(term.axes[op.args[1].index(axis)] for axis in range(len(x.shape))))
            elif op.target is aten.view.default and _long(x) == _long(term.item):
                axes = (axis for axis in term.axes if axis is not None)
                term = _Term(x, tuple(None if size == 1 else next(axes) for size in x.shape))
            elif op.target is aten.index.Tensor and (indexed := self._indexed_in_order(term, op)):
                term = indexed
            else:
                break
        return term, op

    def _indexed_in_order(self, term: _Term, op: Op) -> _Term | None:
        """The source of `x[arange(a), arange(b), ...]`, if that reads all of it."""
        x, indices = op.args
        if len(indices) != len(x.shape) or not all(index and index.dtype in _INTEGERS for index in indices):
            return None
        ranges = [self._bare(_within(term, index))[0] for index in indices]
        if any(
            self._start(each) != 0 or each.item.shape != (n,) for each, n in zip(ranges, x.shape, strict=True)
        ):
            return None
        axes = [each.axes[0] for each in ranges if each.axes[0] is not None]
        return _Term(x, tuple(each.axes[0] for each in ranges)) if len(set(axes)) == len(axes) else None

    def _start(self, term: _Term) -> Any:
        """The first number of a term that is a range of consecutive integers, or else None."""
        term, op = self._bare(term)
        if not op or _name(op) != "arange" or term.item.dtype not in _INTEGERS:
            return None
        start = op.arguments.get("start", 0)
        return start if op.arguments.get("step", 1) == 1 and not isinstance(start, float) else None

    def _placed(self, term: _Term) -> Value:
        """The term's tensor, with the four axes of the scores."""
        sizes = {axis: n for axis, n in zip(term.axes, term.item.shape, strict=True) if axis is not None}
        order = [list(sizes).index(axis) for axis in sorted(sizes)]
        x = self._builder.permute(self._builder.view(term.item, _long(term.item)), order)
        return self._builder.view(x, [sizes.get(axis, 1) for axis in range(4)])

    def _integer(self, term: _Term) -> Value:
        """A whole number that is the same for all keys, in int64."""
        if isinstance(term.item, int) or getattr(term.item, "is_integer", None) is True:
            return self._constant(term.item)
        if not isinstance(term.item, Value) or term.item.dtype not in _INTEGERS or _KEYS in term.axes:
            raise _Unknown
        return self._builder.cast(self._placed(term), torch.int64)

    def _places(self, axis: int) -> Value:
        size, options = self._sizes[axis], {"dtype": torch.int64}
        (places,) = self._builder.emit(
            aten.arange.start_step, (0, size, 1), options, [((size,), torch.int64)]
        )
        return self._builder.view(places, [size if each == axis else 1 for each in range(4)])

    def _constant(self, number: Any) -> Value:
        return full(self._builder, (1, 1, 1, 1), number, torch.int64)

    def _apply(self, target: Any, *arguments: Any) -> Value:
        return apply(self._builder, target, *arguments)

    def _plus(self, x: Value, number: Any) -> Value:
        return x if number == 0 else self._apply(aten.add.Tensor, x, number)

    def _larger(self, a: Value, b: Value) -> Value:
        return self._apply(aten.maximum.default, a, b)

    def _smaller(self, a: Value, b: Value) -> Value:
        return self._apply(aten.minimum.default, a, b)


def _long(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]


def _adds_nothing(op: Op) -> bool:
    return type(op.args[1]) is int and op.args[1] == 0 and op.args[0].dtype == op.outputs[0].dtype
