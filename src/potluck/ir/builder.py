"""Write a graph in canonical form: five kinds of view, no idle operation, and nothing computed twice."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from potluck.ir.graph import Graph, Weight, is_random, prune, substitute
from potluck.ir.ops import IN_PLACE, Op, Value, aten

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


def frozen(nested: Any) -> Any:
    """An argument as a key, in which 1, 1.0 and True differ."""
    if isinstance(nested, list | tuple):
        return tuple(map(frozen, nested))
    if isinstance(nested, dict):
        return tuple((key, frozen(item)) for key, item in nested.items())
    return (repr(nested),) if isinstance(nested, float | bool | complex) else nested


class Builder:
    """Gathers operations. Those with different `device`s are never merged."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.weights: dict[Value, Weight] = {}
        self.maker: dict[Value, Op] = {}
        self.devices: dict[Op, int] = {}
        self.module = ""
        self.device = 0
        self._known: dict[Any, tuple[Value, ...]] = {}

    def graph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        return prune(Graph(tuple(inputs), self.weights, tuple(self.ops), tuple(outputs)))

    def weight(self, weight: Weight) -> Value:
        if weight not in self._known:
            name = weight.source if isinstance(weight.source, str) else weight.source.name
            self._known[weight] = (Value(name, weight.shape, weight.dtype),)
            self.weights[self._known[weight][0]] = weight
        return self._known[weight][0]

    def emit(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Result]
    ) -> tuple[Value, ...]:
        """Append an operation as it is."""
        key = (target, frozen(args), frozen(dict(kwargs)), self.device)
        if key not in self._known:
            name = f"{getattr(target, '_opname', 'value')}_{len(self.ops)}"
            op = Op(
                target, tuple(args), kwargs, tuple(Value(name, *result) for result in results), self.module
            )
            self.ops.append(op)
            self.devices[op] = self.device
            self.maker.update(dict.fromkeys(op.outputs, op))
            if target in IN_PLACE or is_random(op):
                return op.outputs
            self._known[key] = op.outputs
        return self._known[key]

    def one(self, target: Any, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Value:
        return self.emit(target, args, {}, [(tuple(shape), dtype)])[0]

    def copy(self, op: Op, new: Mapping[Value, Value]) -> tuple[Value, ...]:
        """Append another graph's operation, reading `new[value]` for each of its inputs."""
        self.module = op.module
        args, kwargs = substitute((op.args, dict(op.kwargs)), new.__getitem__)
        return self.call(op.target, args, kwargs, [(value.shape, value.dtype) for value in op.outputs])

    def call(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Result]
    ) -> tuple[Value, ...]:
        """Append an operation in its canonical form."""
        if getattr(target, "namespace", None) == "aten" and results:
            outputs = self._canonical(Op(target, tuple(args), kwargs, ()), results)
            if outputs is not None:
                return outputs
        return self.emit(target, args, kwargs, results)

    def _canonical(self, op: Op, results: Sequence[Result]) -> tuple[Value, ...] | None:
        name = op.target._opname
        shape, dtype = results[0]
        x: Any = op.args[0] if op.args else None
        if name in _SAME or (name in _DROPOUTS and not (op.arguments["train"] and op.arguments["p"])):
            return (x,)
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
        if name in ("transpose", "swapaxes", "swapdims", "mT"):
            order = list(range(len(shape)))
            if order:
                a, b = op.args[1:] or (-1, -2)
                order[a], order[b] = order[b], order[a]
            return (self.permute(x, order),)
        if name == "slice":
            axis, start, stop, step = (op.arguments[key] for key in ("dim", "start", "end", "step"))
            return (self.slice(x, axis % len(shape), *slice(start, stop, step).indices(x.shape[axis])),)
        if name == "select":
            axis = op.args[1] % len(x.shape)
            return (self.select(x, axis, op.args[2] % x.shape[axis]),)
        if name in ("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk"):
            axis, start, pieces = op.arguments["dim"] % len(shape), 0, []
            for piece, _ in results:
                pieces.append(self.slice(x, axis, start, start := start + piece[axis]))
            return tuple(pieces)
        if name == "cat" and all(piece.dtype == dtype for piece in x) and (full := [p for p in x if p.numel]):
            return (self.cat(full, op.arguments["dim"] % len(shape)),)
        if name == "unbind":
            return tuple(self.select(x, op.arguments["dim"] % len(x.shape), i) for i in range(len(results)))
        return None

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
        shape = (*x.shape[:axis], len(range(start, stop, step)), *x.shape[axis + 1 :])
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
