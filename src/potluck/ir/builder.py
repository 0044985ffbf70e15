"""Write a graph in canonical form: five kinds of view, no idle operation, and nothing computed twice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from potluck import torch_private
from potluck.ir.graph import Graph, Weight, alias_of, is_random, prune
from potluck.ir.ops import IN_PLACE, Block, Op, Value, aten, blocks_in

Result = tuple[tuple[int, ...], torch.dtype]

VIEWS = frozenset(
    {aten.view.default, aten.permute.default, aten.expand.default, aten.slice.Tensor, aten.select.int}
)
_SAME = {"alias", "clone", "contiguous", "detach", "detach_", "lift_fresh", "lift_fresh_copy"}
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_RESHAPES = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "ravel"}
_RESHAPES |= {"squeeze", "unsqueeze"}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLS |= {"empty": 0, "empty_like": 0, "new_empty": 0, "empty_strided": 0, "empty_permuted": 0}
_TRANSPOSES = {"transpose", "swapaxes", "swapdims", "mT"}
_SPLITS = {"split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk"}
_CANONICAL = {*_SAME, *_DROPOUTS, *_RESHAPES, *_FILLS, *_TRANSPOSES, *_SPLITS, "slice", "select", "unbind"}
_CANONICAL |= {"to", "_to_copy", "type_as", "copy", "expand", "expand_as", "broadcast_to", "cat"}
_CANONICAL |= {"full", "full_like", "new_full", "permute", "t", "numpy_T"}
# torch only marks such a view, and relies on a later `clone` to compute it. A graph drops clones.
_MARKED = {
    "conj": aten.conj_physical.default,
    "_conj": aten.conj_physical.default,
    "_neg_view": aten.neg.default,
}
_CANONICAL |= {*_MARKED}
_OWN_KEYS = frozenset({int, Value})


def frozen(nested: Any) -> Any:
    """An argument as a key, in which 1, 1.0 and True differ."""
    if isinstance(nested, list | tuple):
        return tuple([item if type(item) in _OWN_KEYS else frozen(item) for item in nested])
    if isinstance(nested, dict):
        return tuple([(key, frozen(item)) for key, item in nested.items()])
    return (repr(nested),) if isinstance(nested, float | bool | complex) else nested


def signature(op: Op) -> Any:
    """A key that is equal for operations which do the same to values of the same shapes and dtypes."""
    places: dict[Value, int] = {}

    def key(item: Any) -> Any:
        if type(item) is Value:
            return places.setdefault(item, len(places)), item.shape, item.dtype
        if isinstance(item, list | tuple):
            return tuple([each if type(each) is int else key(each) for each in item])
        return frozen(item)

    return op.target, key(op.args), tuple([(name, key(item)) for name, item in op.kwargs.items()])


class Builder:
    """Gathers operations, which take its `module`, `device` and `recomputed` as they are at the time.

    Those that differ in either of the last two are never merged. Sizes may be symbols.
    """

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.weights: dict[Value, Weight] = {}
        self.maker: dict[Value, Op] = {}
        self.devices: dict[Op, int] = {}
        self.module = ""
        self.device = 0
        self.recomputed = False
        self._known: dict[Any, tuple[Value, ...]] = {}

    def graph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        return prune(Graph(tuple(inputs), self.weights, tuple(self.ops), tuple(outputs)))

    def weight(self, weight: Weight) -> Value:
        if (known := self._known.get(weight)) is None:
            known = self._known[weight] = (Value(weight.source.name, weight.shape, weight.dtype),)
            self.weights[known[0]] = weight
        return known[0]

    def emit(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Result]
    ) -> tuple[Value, ...]:
        """Append an operation as it is."""
        key = (target, frozen(args), frozen(dict(kwargs)) if kwargs else (), self.device, self.recomputed)
        if (outputs := self._known.get(key)) is None:
            outputs = tuple([Value("", *result) for result in results])
            op = Op(target, tuple(args), kwargs, outputs, self.module, self.recomputed)
            self.ops.append(op)
            self.devices[op] = self.device
            for value in outputs:
                self.maker[value] = op
            if type(target) is not Block and not (target in IN_PLACE or is_random(op)):
                self._known[key] = outputs
        return outputs

    def one(self, target: Any, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Value:
        return self.emit(target, args, {}, [(tuple(shape), dtype)])[0]

    def copy(
        self, op: Op, new: Mapping[Value, Value], sizes: Callable[[Any], Any] | None = None
    ) -> tuple[Value, ...]:
        """Append another graph's operation, reading `new[value]` for each input. `sizes` binds symbols."""
        self.module, self.recomputed, op = op.module, op.recomputed, op.reading(new, sizes)
        results = [(sizes(value.shape) if sizes else value.shape, value.dtype) for value in op.outputs]
        return self.call(op.target, op.args, op.kwargs, results)

    def call(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Result]
    ) -> tuple[Value, ...]:
        """Append an operation in its canonical form."""
        if _has_canonical_form(target) and results:
            outputs = self._canonical(Op(target, tuple(args), kwargs, ()), results)
            if outputs is not None:
                return outputs
        return self.emit(target, args, kwargs, results)

    def _canonical(self, op: Op, results: Sequence[Result]) -> tuple[Value, ...] | None:
        name = torch_private.op_name(op.target)
        shape, dtype = results[0]
        x: Any = op.args[0] if op.args else None
        if name in _SAME or (name in _DROPOUTS and not (op.arguments["train"] and op.arguments["p"])):
            return (x,)
        if name in _MARKED:
            return (self.one(_MARKED[name], (x,), shape, dtype),)
        if name in _RESHAPES and dtype == x.dtype:
            return (self.view(x, shape),)
        if name in ("to", "_to_copy", "type_as"):
            return (self.cast(x, dtype),)
        if name == "copy":
            return (self.expand(self.cast(op.args[1], dtype), shape),)
        if name in ("expand", "expand_as", "broadcast_to"):
            return (self.expand(x, shape),)
        if name in _FILLS or name in ("full", "full_like", "new_full"):
            fill = op.arguments.get("fill_value", _FILLS.get(name))
            return self.emit(aten.full.default, (list(shape), fill), {"dtype": dtype}, results)
        if name == "permute":
            return (self.permute(x, [axis % len(shape) for axis in op.arguments["dims"]]),)
        if name in ("t", "numpy_T"):
            return (self.permute(x, range(len(shape))[::-1]),)
        if name in _TRANSPOSES:
            order = list(range(len(shape)))
            if order:
                a, b = op.args[1:] or (-1, -2)
                order[a], order[b] = order[b], order[a]
            return (self.permute(x, order),)
        if name == "slice":
            axis, start, stop, step = (op.arguments[key] for key in ("dim", "start", "end", "step"))
            return (self._slice(x, axis % len(shape), slice(start, stop, step), shape),)
        if name == "select":
            axis, index = op.args[1] % len(x.shape), op.args[2]
            return (self.select(x, axis, index % x.shape[axis] if _known(index, x.shape[axis]) else index),)
        if name in _SPLITS:
            axis, start, pieces = op.arguments["dim"] % len(shape), 0, []
            for piece, _ in results:
                pieces.append(self._slice(x, axis, slice(start, start := start + piece[axis], 1), piece))
            return tuple(pieces)
        if name == "cat" and all(piece.dtype == dtype for piece in x) and (full := [p for p in x if p.numel]):
            return (self.cat(full, op.arguments["dim"] % len(shape)),)
        if name == "unbind":
            return tuple(self.select(x, op.arguments["dim"] % len(x.shape), i) for i in range(len(results)))
        return None

    def _slice(self, x: Value, axis: int, span: Any, shape: tuple[int, ...]) -> Value:
        """Bounds that are symbols, or that count from one, stay as they were written."""
        if _known(span.start or 0, span.stop or 0, span.step, x.shape[axis]):
            return self.slice(x, axis, *_bounds(span, x.shape[axis]))
        arguments = (x, axis, span.start, span.stop, span.step)
        return x if shape == x.shape else self.one(aten.slice.Tensor, arguments, shape, x.dtype)

    def _before(self, x: Value, target: Any) -> Op | None:
        op = self.maker.get(x)
        return op if op and op.target is target and self.devices[op] == self.device else None

    def view(self, x: Value, shape: Sequence[int]) -> Value:
        if tuple(shape) != x.shape and (earlier := self._before(x, aten.view.default)):
            x = earlier.args[0]
        return x if tuple(shape) == x.shape else self.one(aten.view.default, (x, list(shape)), shape, x.dtype)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        if earlier := self._before(x, aten.permute.default):
            x, order = earlier.args[0], [earlier.args[1][axis] for axis in order]
        if list(order) == sorted(order):
            return x
        return self.one(aten.permute.default, (x, list(order)), [x.shape[axis] for axis in order], x.dtype)

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        if tuple(shape) == x.shape:
            return x
        return self.one(aten.expand.default, (x, list(shape)), shape, x.dtype)

    def slice(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        shape = (*x.shape[:axis], max(0, (stop - start + step - 1) // step), *x.shape[axis + 1 :])
        if shape == x.shape:
            return x
        return self.one(aten.slice.Tensor, (x, axis, start, max(start, stop), step), shape, x.dtype)

    def select(self, x: Value, axis: int, index: int) -> Value:
        return self.one(aten.select.int, (x, axis, index), x.shape[:axis] + x.shape[axis + 1 :], x.dtype)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if dtype == x.dtype:
            return x
        return self.emit(aten._to_copy.default, (x,), {"dtype": dtype}, [(x.shape, dtype)])[0]

    def cat(self, pieces: Sequence[Value], axis: int) -> Value:
        if len(pieces) == 1:
            return pieces[0]
        shape = list(pieces[0].shape)
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        return self.one(aten.cat.default, (list(pieces), axis), shape, pieces[0].dtype)


def begin_copy(graph: Graph) -> tuple[Builder, dict[Value, Value]]:
    """A builder that holds a graph's weights, and the map from that graph's values to its own."""
    builder = Builder()
    new = {value: builder.weight(weight) for value, weight in graph.weights.items()}
    return builder, new | {value: value for value in graph.inputs}


def each_block(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """Apply a pass to each distinct block, and to the graph that calls them."""
    new = {}
    for block in blocks_in(graph.ops):
        body = rewrite(given := Graph(block.inputs, {}, block.ops, block.outputs))
        if body is not given:
            ops, outputs = list(body.ops), []
            for value in body.outputs:
                if value in outputs or value in body.inputs:  # A call makes each of its outputs.
                    ops.append(alias_of(value))
                    value = ops[-1].outputs[0]
                outputs.append(value)
            new[block] = Block(tuple(ops), body.inputs, tuple(outputs))
    calls = tuple(replace(op, target=new[op.target]) if op.target in new else op for op in graph.ops)
    return rewrite(replace(graph, ops=calls) if new else graph)


def _has_canonical_form(target: Any) -> bool:
    return getattr(target, "namespace", None) == "aten" and torch_private.op_name(target) in _CANONICAL


def _known(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _bounds(span: Any, size: int) -> tuple[int, int, int]:
    """As `span.indices(size)`, which would turn `Varying` sizes into plain ones."""
    start, stop = span.start or 0, size if span.stop is None else span.stop
    start, stop = (max(0, bound + size) if bound < 0 else min(size, bound) for bound in (start, stop))
    return start, stop, span.step
