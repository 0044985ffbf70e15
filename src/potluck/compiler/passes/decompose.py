"""Replace the operations that someone refuses with torch's own decompositions of them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from potluck import torch_private
from potluck.compiler.trace.failures import quietly
from potluck.compiler.trace.shapes import Shapes
from potluck.compiler.trace.tape import Tape
from potluck.compiler.trace.tree_spec import flatten
from potluck.ir.builder import Builder, begin_copy, signature
from potluck.ir.graph import Graph, is_random
from potluck.ir.library import REFERENCES
from potluck.ir.ops import Op, Value, aten
from potluck.ir.symbols import Binding, specialize

_DEEPEST = 8
_META = torch.device("meta")  # So that no decomposition picks a kernel for one kind of device.


def decompose(graph: Graph, accepts: Callable[[Op], bool], shapes: Shapes | None = None) -> Graph:
    """An operation is replaced only if all of its parts, or their parts, are accepted.

    A graph with symbols needs the `shapes` of its trace, to which decompositions may add guards.
    """
    known: dict[Any, Graph | bool] = {}
    own_shapes = functools.cache(lambda: shapes or Shapes())

    def verdict(op: Op, depth: int) -> Graph | bool:
        """Whether the operation is accepted as it is, or else the accepted parts to replace it with."""
        if (found := known.get(key := signature(op))) is None:
            found = known[key] = accepts(op)  # False for now, since a decomposition may lead back to itself.
            if not found and depth < _DEEPEST and (parts := _one_level(op, own_shapes)):
                parts = expand(parts, depth + 1)
                if all(verdict(part, depth + 1) is True for part in parts.ops):
                    found = known[key] = parts
        return found

    def expand(graph: Graph, depth: int) -> Graph:
        refused = {op: parts for op in graph.ops if isinstance(parts := verdict(op, depth), Graph)}
        if not refused:
            return graph
        builder, new = begin_copy(graph)
        for op in graph.ops:
            outputs = _inline(builder, refused[op], op, new) if op in refused else builder.copy(op, new)
            new.update(zip(op.outputs, outputs, strict=True))
        return builder.graph(graph.inputs, [new[value] for value in graph.outputs])

    return expand(graph, 0)


def _inline(builder: Builder, parts: Graph, op: Op, new: dict[Value, Value]) -> list[Value]:
    inner = dict(zip(parts.inputs, (new[value] for value in dict.fromkeys(op.inputs)), strict=True))
    for part in parts.ops:
        named = replace(part, module=op.module, recomputed=op.recomputed)
        inner.update(zip(part.outputs, builder.copy(named, inner), strict=True))
    return [inner[value] for value in parts.outputs]


def _one_level(op: Op, own_shapes: Callable[[], Shapes]) -> Graph | None:
    if (
        not isinstance(op.target, torch_private.OpOverload)
        or torch_private.schema(op.target).is_mutable
        or is_random(op)
    ):
        return None
    if "upsample_bi" in torch_private.op_name(op.target) and op.outputs[0].dtype == torch.uint8:
        return None  # torch's kernel rounds after each axis, and its decomposition only once.
    if op.target is aten.batch_norm.default and not op.arguments["training"]:
        function: Any = _batch_norm  # torch's own picks a kernel for the device that it is traced on.
    elif op.target in REFERENCES:
        function = REFERENCES[op.target]
    elif torch_private.has_kernel(op.target, "CompositeImplicitAutograd"):
        function = op.target.decompose
    elif (function := torch_private.decomposition_table.get(op.target)) is None:
        return None
    shapes, inputs = own_shapes(), tuple(dict.fromkeys(op.inputs))
    tape = Tape(shapes)
    try:
        with (
            quietly(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch_private.enable_python_dispatcher(),
        ):
            fakes: Any = {value: tape.input(value, _META, writable=False) for value in inputs}
            call = op.reading(
                fakes, lambda item: _META if isinstance(item, torch.device) else shapes.number(item)
            )
            with shapes.mode, tape:
                outputs = tuple(map(tape.value, flatten(function(*call.args, **call.kwargs))[0]))
    except Exception:  # Whatever stops a decomposition, the operation still runs whole on the CPU.
        return None
    parts = specialize(Graph(inputs, tape.weights, tuple(tape.ops), outputs), Binding({}))
    same = [(v.shape, v.dtype) for v in parts.outputs] == [(v.shape, v.dtype) for v in op.outputs]
    return parts if same and not parts.weights else None


def _batch_norm(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    weight, bias, mean, variance, _, momentum, eps, _ = arguments
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)[0]
