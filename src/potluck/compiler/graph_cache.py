"""Keep what the passes make of a trace on disk, as JSON.

What a model's Python will do cannot be told without running it: it may read any attribute, global or file. So
every process traces, and the trace itself is the key, with the options, the devices and the versions. An
entry cannot be stale, and holds no weights: it names those of the trace by their places.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from potluck import torch_private
from potluck.compiler.trace.capture import Capture
from potluck.ir.graph import DeviceState, Graph, Source, Weight
from potluck.ir.ops import Block, Op, Value, blocks_in
from potluck.storage.cache import Cache

VERSION = 1
_WORTH_KEEPING = 200  # Operations. A smaller graph compiles as quickly as it is read.
_DIGEST = "digest of the trace"
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


class Prepared(NamedTuple):
    graph: Graph
    guards: Sequence[Any]  # What the passes took for granted of the symbols.


def cached(capture: Capture, options: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
    """`options` has all else that the result depends on, in numbers, strings and tuples."""
    if len(capture.graph.ops) < _WORTH_KEEPING:
        return prepare()
    codec, cache = _Codec(capture), Cache("graph")
    try:
        if _DIGEST not in capture.compiled:
            trace = json.dumps(codec.encode(Prepared(capture.graph, capture.guards)))
            capture.compiled[_DIGEST] = hashlib.sha256(trace.encode()).hexdigest()
        key = json.dumps([VERSION, torch.__version__, options, capture.compiled[_DIGEST]])
    except _Unstorable:
        return prepare()
    if stored := cache.read(key.encode()):
        # An entry that makes no sense is written again.
        with contextlib.suppress(
            ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError
        ):
            return codec.decode(json.loads(stored))
    prepared = prepare()
    with contextlib.suppress(_Unstorable):
        cache.write(key.encode(), json.dumps(codec.encode(prepared)).encode())
    return prepared


class _Unstorable(Exception):
    """The graph holds something that JSON cannot, such as a Python object."""


class _Codec:
    """Anything but a plain number or string becomes a list that begins with its kind."""

    def __init__(self, capture: Capture) -> None:
        self._symbols = list(capture.shapes.examples)
        self._sources = list(dict.fromkeys(weight.source for weight in capture.graph.weights.values()))
        self._places = {source: i for i, source in enumerate(self._sources)}
        self._encode_constant = functools.lru_cache(maxsize=None, typed=True)(self._constant)

    def encode(self, prepared: Prepared) -> Any:
        graph, blocks = prepared.graph, blocks_in(prepared.graph.ops)
        bodies = [self._body(block.inputs, block.ops, block.outputs, ()) for block in blocks]
        weights = [self._item((w.source, w.dtype, w.transposed, w.cuts), {}) for w in graph.weights.values()]
        body = self._body((*graph.inputs, *graph.weights), graph.ops, graph.outputs, blocks)
        return bodies, body, weights, self._item(list(prepared.guards), {})

    def _body(self, inputs: Sequence[Value], ops: Sequence[Op], outputs: Any, blocks: Sequence[Block]) -> Any:
        numbers: dict[Value, int] = {}

        def declare(values: Sequence[Value]) -> Any:
            numbers.update({value: len(numbers) + i for i, value in enumerate(values)})
            return [self._encode_constant((value.shape, value.dtype)) for value in values]

        declared, rows = declare(inputs), []
        for op in ops:
            target = blocks.index(op.target) if type(op.target) is Block else self._encode_constant(op.target)
            kwargs = {key: self._item(item, numbers) for key, item in op.kwargs.items()}
            rows.append(
                (target, self._item(op.args, numbers), kwargs, declare(op.outputs), op.module, op.recomputed)
            )
        return declared, rows, [numbers[value] for value in outputs]

    def _item(self, item: Any, numbers: dict[Value, int]) -> Any:
        if item is None or type(item) in (int, bool, str, float):
            return item
        if type(item) is Value:
            return "value", numbers[item]
        if type(item) in (list, tuple):
            return type(item).__name__, *[self._item(each, numbers) for each in item]
        if not isinstance(item, Hashable):
            raise _Unstorable
        return self._encode_constant(item)

    def _constant(self, item: Any) -> Any:
        if type(item) is tuple:
            return self._item(item, {})
        if isinstance(item, Source):
            return "source", self._places[item], *(item.quantized or ())[:3]
        if isinstance(item, DeviceState):
            return "state", item.name
        if isinstance(item, torch_private.OpOverload | torch.device):
            return "device" if isinstance(item, torch.device) else "operation", str(item)
        if isinstance(item, _NAMED):
            return "torch", str(item).removeprefix("torch.")
        if isinstance(item, sympy.Basic) and item in self._symbols:
            return "symbol", self._symbols.index(item)
        if isinstance(item, sympy.Rational):
            return "sympy", "Rational", item.p, item.q
        if isinstance(item, sympy.Float):
            return "sympy", "Float", float(item)
        if isinstance(item, sympy.Basic) and _function(type(item).__name__) is type(item) and item.args:
            return "sympy", type(item).__name__, *map(self._encode_constant, item.args)
        raise _Unstorable

    def decode(self, stored: Any) -> Prepared:
        bodies, body, weights, guards = stored
        blocks = [self._read_body(each, ()) for each in bodies]
        top = self._read_body(body, blocks)
        given = len(top.inputs) - len(weights)
        held = {}
        for value, weight in zip(top.inputs[given:], weights, strict=True):
            source, dtype, transposed, cuts = self._read(weight, ())
            held[value] = Weight(source, value.shape, dtype, transposed, cuts)
        return Prepared(Graph(top.inputs[:given], held, top.ops, top.outputs), self._read(guards, ()))

    def _read_body(self, body: Any, blocks: Sequence[Block]) -> Block:
        declared, rows, outputs = body
        values = [Value("", *self._read(each, ())) for each in declared]
        inputs, ops = tuple(values), []
        for target, args, kwargs, results, module, recomputed in rows:
            if not all(map(str.isidentifier, kwargs)):  # The torch backends write these into Python source.
                raise ValueError("not an argument's name")
            target = blocks[target] if isinstance(target, int) else self._read(target, ())
            kwargs = {key: self._read(item, values) for key, item in kwargs.items()}
            made = tuple(Value("", *self._read(each, ())) for each in results)
            ops.append(Op(target, self._read(args, values), kwargs, made, module, recomputed))
            values += made
        return Block(tuple(ops), inputs, tuple(values[number] for number in outputs))

    def _read(self, item: Any, values: Sequence[Value]) -> Any:
        match item:
            case ["value", int(number)]:
                return values[number]
            case ["list" | "tuple" as kind, *items]:
                return (list if kind == "list" else tuple)([self._read(each, values) for each in items])
            case ["source", int(place), *_]:
                return self._sources[place]
            case ["state", str(name)]:
                return DeviceState(name)
            case ["device", str(name)]:
                return torch.device(name)
            case ["operation", str(name)]:
                namespace, packet, overload = name.split(".")
                found = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
                if isinstance(found, torch_private.OpOverload):
                    return found
            case ["torch", str(name)] if isinstance(vars(torch)[name], _NAMED):
                return vars(torch)[name]
            case ["symbol", int(place)]:
                return self._symbols[place]
            case ["sympy", str(name), *items]:
                arguments = [self._read(each, ()) for each in items]
                if all(
                    isinstance(each, int | float | sympy.Basic) for each in arguments
                ):  # sympy would run a string.
                    return _function(name)(*arguments)
            case None | int() | str() | float():
                return item
        raise ValueError("not part of a graph")


def _function(name: str) -> Any:
    """The class of an expression, such as `Mul` or `FloorDiv`, or None."""
    found = torch_private.size_functions().get(name) or vars(sympy).get(name)
    return found if isinstance(found, type) and issubclass(found, sympy.Basic) else None
