"""Replace the operations that someone refuses with torch's own decompositions of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from potluck.ir.builder import Builder, begin_copy, frozen
from potluck.ir.graph import Graph, is_random, substitute
from potluck.ir.ops import Op, Value, aten

_DEEPEST = 8


def decompose(graph: Graph, accepts: Callable[[Op], bool]) -> Graph:
    """An operation is replaced only if all of its parts, or their parts, are accepted."""
    known: dict[Any, Graph | None] = {}

    def parts_of(op: Op, depth: int) -> Graph | None:
        distinct = list(dict.fromkeys(op.inputs))
        signature = substitute((op.args, dict(op.kwargs)), lambda v: (distinct.index(v), v.shape, v.dtype))
        key = (op.target, frozen(signature))
        if key not in known:
            known[key] = None  # A decomposition that leads back to itself is none.
            parts = _one_level(op, distinct) if depth < _DEEPEST else None
            if parts is not None:
                parts = expand(parts, depth + 1)
                known[key] = parts if all(map(accepts, parts.ops)) else None
        return known[key]

    def expand(graph: Graph, depth: int) -> Graph:
        refused = {op: parts for op in graph.ops if not accepts(op) and (parts := parts_of(op, depth))}
        if not refused:
            return graph
        builder, new = begin_copy(graph)
        for op in graph.ops:
            outputs = inline(builder, refused[op], op, new) if op in refused else builder.copy(op, new)
            new.update(zip(op.outputs, outputs, strict=True))
        return builder.graph(graph.inputs, [new[value] for value in graph.outputs])

    def inline(builder: Builder, parts: Graph, op: Op, new: dict[Value, Value]) -> list[Value]:
        inner = dict(zip(parts.inputs, (new[value] for value in dict.fromkeys(op.inputs)), strict=True))
        for part in parts.ops:
            named = Op(part.target, part.args, part.kwargs, part.outputs, op.module)
            inner.update(zip(part.outputs, builder.copy(named, inner), strict=True))
        return [inner[value] for value in parts.outputs]

    return expand(graph, 0)


def _one_level(op: Op, inputs: Sequence[Value]) -> Graph | None:
    if not isinstance(op.target, torch._ops.OpOverload) or op.target._schema.is_mutable or is_random(op):
        return None
    if op.target is aten.batch_norm.default and not op.arguments["training"]:
        function: Any = _batch_norm  # torch's own picks a kernel for the device that it is traced on.
    elif torch._C._dispatch_has_kernel_for_dispatch_key(op.target.name(), "CompositeImplicitAutograd"):
        function = op.target.decompose
    elif (function := decomposition_table.get(op.target)) is None:
        return None
    tensors = {value: torch.empty(value.shape, dtype=value.dtype, device="meta") for value in inputs}
    args, kwargs = substitute((op.args, dict(op.kwargs)), tensors.__getitem__)
    recorder = _Recorder(tensors)
    try:
        with torch.no_grad(), recorder:
            results = function(*args, **kwargs)
        outputs = [recorder.values[id(tensor)] for tensor in tree_leaves(results)]
    except Exception:  # Whatever stops a decomposition, the operation still runs whole on the CPU.
        return None
    if [(v.shape, v.dtype) for v in outputs] != [(v.shape, v.dtype) for v in op.outputs]:
        return None
    return recorder.builder.graph(inputs, outputs)


def _batch_norm(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    weight, bias, mean, variance, _, momentum, eps, _ = arguments
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)[0]


class _Recorder(TorchDispatchMode):
    """Writes down what a function does to meta tensors, and raises if that has no functional form."""

    def __init__(self, inputs: dict[Value, torch.Tensor]) -> None:
        super().__init__()
        self.builder = Builder()
        self.values = {id(tensor): value for value, tensor in inputs.items()}
        self._shared = set(self.values)  # Writing to one of these would change another tensor too.
        self._alive = list(inputs.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        named = tree_map(lambda x: self.values[id(x)] if isinstance(x, torch.Tensor) else x, (args, kwargs))
        if func is aten.as_strided.default and not (args[0].is_contiguous() and args[0]._base is None):
            raise NotImplementedError("depends on strides")
        if writes := func._schema.is_mutable:
            func = getattr(getattr(aten, func._opname.removesuffix("_")), func._overloadname)
            if func._schema.is_mutable or (id(args[0]) in self._shared and not func.is_view):
                raise NotImplementedError("writes to shared memory")
        result = func(*args, **kwargs)
        tensors = tree_leaves(result)
        outputs = self.builder.call(func, named[0], named[1], [(tuple(t.shape), t.dtype) for t in tensors])
        if writes:
            if result.shape != args[0].shape:
                raise NotImplementedError("reshapes in place")
            self.values[id(args[0])] = self.builder.cast(outputs[0], args[0].dtype)
            return args[0]
        self._alive += tensors
        self.values.update(zip(map(id, tensors), outputs, strict=True))
        if func.is_view:
            self._shared.update(map(id, (args[0], *tensors)))
        return result
