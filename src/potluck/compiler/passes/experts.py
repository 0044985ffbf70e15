"""Find the layers of mixtures of experts, and make each one `expert_linear`.

Models spell them in two ways. One copies each row's matrix, and multiplies in a batch. The other sorts the
rows by expert, multiplies each group, and puts the rows back in order. If all between those two treats each
row alone, the sort changes nothing, and it is left out.

The gradient of the rows is the same product with the matrices transposed. That of the matrices has no such
operation, so experts that are trained stay as they are.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from potluck.compiler.sharding.axes import axis_maps
from potluck.ir.builder import begin_copy
from potluck.ir.experts import EXPERT_LINEAR
from potluck.ir.graph import Graph, readers
from potluck.ir.ops import Op, Value, aten
from potluck.weights.backward import QUANTIZED_EXPERT_LINEAR_BACKWARD
from potluck.weights.operations import QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

_GRADIENTS = "transformers.grouped_mm_fallback_backward.default"  # Of the rows, and of the matrices.
# The grouped products, with the ranks of their inputs: rows, matrices, offsets, and perhaps a gradient.
_RANKS = {"aten._grouped_mm.default": [2, 3, 1], "transformers.grouped_mm_fallback.default": [2, 3, 1]}
_RANKS[_GRADIENTS] = [2, 3, 1, 2]
_ON_BLOCKS = (QUANTIZED_EXPERT_LINEAR, QUANTIZED_EXPERT_LINEAR_BACKWARD)
Makers = Mapping[Value, Op]


class _Picked(NamedTuple):
    x: Value
    stack: Value
    experts: Value
    depth_last: bool  # Whether the sums run along the stack's last axis.


def fuse_experts(graph: Graph, training: bool = False) -> Graph:
    makers = {value: op for op in graph.ops for value in op.outputs}

    def is_frozen(stack: Value) -> bool:
        while (op := makers.get(stack)) and op.target in (aten.permute.default, aten._to_copy.default):
            stack = op.args[0]
        return not training or (stack in graph.weights and not graph.weights[stack].is_cache)

    def gives_only_rows(op: Op) -> bool:
        """Nothing reads the gradient of its matrices, which the fused product does not make."""
        return not any(
            value in graph.outputs or any(value in each.inputs for each in graph.ops)
            for value in op.outputs[1:]
        )

    # For each grouped product, the sort that made its groups.
    grouped = {
        op: sort
        for op in graph.ops
        if (sort := _sort_before(op, makers)) and is_frozen(op.args[1]) and (training or gives_only_rows(op))
    }
    batched = {op: parts for op in graph.ops if (parts := _picked(op, makers)) and is_frozen(parts.stack)}
    if not (grouped or batched):
        return graph
    unsorted: dict[Op, Value] = {}
    needless = set()
    for sort in dict.fromkeys(grouped.values()):
        if found := _unsortings(graph, sort, grouped, makers):
            unsorted |= found
            needless.add(sort)
    orders = {sort.outputs[1] for sort in needless}
    builder, new = begin_copy(graph)
    read_by = readers(graph.ops)

    def product(x: Value, stack: Value, experts: Value, depth_last: bool) -> Value:
        if depth_last:
            matrices = new[stack]
        elif (
            not training
            and stack in graph.weights
            and len(read_by[stack]) == 1
            and not graph.weights[stack].cuts
        ):
            count, depth, outputs = stack.shape  # It is stored as the kernels read it fastest.
            matrices = builder.weight(
                replace(graph.weights[stack], shape=(count, outputs, depth), transposed=True)
            )
        else:
            matrices = builder.permute(new[stack], (0, 2, 1))
        rows = builder.view(new[x], (x.shape[0], matrices.shape[2]))
        matrices = builder.cast(matrices, x.dtype)
        shape = (x.shape[0], matrices.shape[1])
        return builder.one(EXPERT_LINEAR, (rows, matrices, new[experts]), shape, x.dtype)

    for op in graph.ops:
        out, builder.module = op.outputs[0], op.module
        if op in grouped:
            new[out] = product(_rows_of(op), op.args[1], grouped[op].outputs[0], op.name == _GRADIENTS)
        elif op in batched:
            new[out] = builder.view(product(*batched[op]), out.shape)
        elif op in needless:
            new[out] = new[op.args[0]]
            new[op.outputs[1]] = builder.one(aten.arange.default, out.shape, out.shape, torch.int64)
        elif op in unsorted and op.target is aten.index_put.default:
            (count, *rest), rows = out.shape, new[unsorted[op]]
            each = builder.view(rows, (count, _copies(op, orders.__contains__, makers), *rest))
            total = builder.one(aten.sum.dim_IntList, (each, [1]), out.shape, out.dtype)
            new[out] = builder.one(aten.add.Tensor, (new[op.args[0]], total), out.shape, out.dtype)
        elif op in unsorted:
            new[out] = new[unsorted[op]]
        elif op.target is aten.index_select.default and op.args[2] in orders and _has_rows(op):
            new[out] = new[op.args[0]]
        elif op.target is aten.index.Tensor and (copies := _copies(op, orders.__contains__, makers)):
            (count, *rest), source = op.args[0].shape, new[op.args[0]]
            repeated = builder.expand(builder.view(source, (count, 1, *rest)), (count, copies, *rest))
            new[out] = builder.view(repeated, out.shape)
        else:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def with_narrow_experts(graph: Graph) -> Graph:
    """Autocast passes over transformers' experts. They are to multiply in 16 bits if the other layers do."""
    halves = [op.outputs[0].dtype for op in graph.ops if op.target is QUANTIZED_LINEAR]
    halves = [dtype for dtype in halves if dtype.itemsize == 2]
    if not halves or not any(op.target in _ON_BLOCKS for op in graph.ops):
        return graph
    builder, new = begin_copy(graph)
    for op in graph.ops:
        if op.target in _ON_BLOCKS:
            (x, *rest), (out,), builder.module = op.reading(new).args, op.outputs, op.module
            made = builder.one(op.target, (builder.cast(x, halves[0]), *rest), out.shape, halves[0])
            new[out] = builder.cast(made, out.dtype)
        else:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _rows_of(grouped: Op) -> Value:
    return cast(Value, grouped.args[3 if grouped.name == _GRADIENTS else 0])


def _has_rows(selection: Op) -> bool:
    """Whether an `index_select` takes as many rows as there are."""
    return selection.args[1] == 0 and selection.args[0].shape == selection.outputs[0].shape


def _maker(value: Any, target: Any, makers: Makers) -> Op | None:
    op = makers.get(value) if isinstance(value, Value) else None
    return op if op and op.target is target else None


def _before_autocast(value: Value, makers: Makers) -> Value:
    cast = _maker(value, aten._to_copy.default, makers)
    return cast.args[0] if cast and cast.args[0].dtype == torch.float32 else value


def _picked(op: Op, makers: Makers) -> _Picked | None:
    """The parts of a batch of products of single rows with `stack[experts]`, or with its transposes."""
    for side in (0, 1) if op.target is aten.bmm.default else ():
        matrices = _before_autocast(op.args[side], makers)
        swap = _maker(matrices, aten.permute.default, makers)
        swap = swap if swap and list(swap.args[1]) == [0, 2, 1] else None
        index = _maker(
            _before_autocast(swap.args[0], makers) if swap else matrices, aten.index.Tensor, makers
        )
        if index and len(index.inputs) == 2 and len(index.args[1]) == 1:
            stack, experts = index.inputs
            is_list = len(experts.shape) == 1 and experts.dtype in (torch.int64, torch.int32)
            if is_list and stack.dtype.is_floating_point and op.outputs[0].shape[2 - side] == 1:
                return _Picked(op.args[1 - side], stack, experts, depth_last=side == bool(swap))
    return None


def _sort_before(op: Op, makers: Makers) -> Op | None:
    """The sort of experts' numbers, if a grouped product's offsets are the running counts of those."""
    if [len(x.shape) for x in op.inputs] != _RANKS.get(op.name):
        return None
    x, stack, offsets, *_ = op.inputs
    total = _maker(offsets, aten.cumsum.default, makers)
    counts = total and _maker(total.args[0], aten.histc.default, makers)
    if not counts or counts.args[1:] != (stack.shape[0], 0, stack.shape[0] - 1):
        return None
    experts = (_maker(counts.args[0], aten._to_copy.default, makers) or counts).args[0]
    sort = _maker(experts, aten.sort.default, makers) or _maker(experts, aten.sort.stable, makers)
    if not sort or sort.arguments["descending"] or experts is not sort.outputs[0]:
        return None
    whole = experts.dtype in (torch.int64, torch.int32) and experts.shape == x.shape[:1]
    return sort if whole and op.outputs[0].dtype == x.dtype == stack.dtype else None


def _unsortings(graph: Graph, sort: Op, grouped: Mapping[Op, Op], makers: Makers) -> dict[Op, Value]:
    """The operations that undo a sort, each with its sorted rows. None, if the order matters to others."""
    order, count = sort.outputs[1], sort.outputs[1].shape[0]
    rows, found = set(sort.outputs), {}
    inverses: set[Value] = set()
    for op in graph.ops[graph.ops.index(sort) + 1 :]:
        args = op.args
        if rows.isdisjoint(op.inputs) and inverses.isdisjoint(op.inputs):
            continue
        if op.target is aten.histc.default and args[0] in rows:
            continue  # Counts do not depend on the order.
        if op.target is aten.index_put.default and _inverts(op, order, makers):
            inverses.add(op.outputs[0])
        elif op.target is aten.index_put.default and _adds_copies(op, rows, order, makers):
            found[op] = args[2]
        elif op.target is aten.index_copy.default and args[1:3] == (0, order) and args[3] in rows:
            if args[0].shape != args[3].shape:
                return {}
            found[op] = args[3]
        elif (
            op.target is aten.index.Tensor and args[0] in rows and args[1][0] in inverses and not args[1][1:]
        ):
            found[op] = args[0]
        elif inverses.isdisjoint(op.inputs) and (
            _rows_of(op) in rows if grouped.get(op) is sort else _treats_rows_alone(op, rows, count)
        ):
            rows.update(op.outputs)
        else:
            return {}
    return found if (rows | inverses).isdisjoint(graph.outputs) else {}


def _inverts(op: Op, order: Value, makers: Makers) -> bool:
    """Whether it is `inverse[order] = arange(len(order))`."""
    base, places, values, *adds = op.args
    counting = _maker(values, aten.arange.default, makers)
    return (
        bool(counting)
        and list(places) == [order]
        and base.shape == values.shape == order.shape
        and not any(adds)
    )


def _adds_copies(op: Op, rows: set[Value], order: Value, makers: Makers) -> bool:
    """Whether it is `x[order // n] += rows`, which is the gradient of `x[order // n]`."""
    base, _, values, *adds = op.args
    whole = values.shape == (*order.shape, *base.shape[1:]) and values in rows and base not in rows
    return whole and any(adds) and bool(_copies(op, lambda each: each is order, makers))


def _treats_rows_alone(op: Op, rows: set[Value], count: Any) -> bool:
    if any(value.shape[:1] != (count,) for value in op.outputs):
        return False
    if op.target in (aten.view.default, aten.floor_divide.default) and len(op.inputs) == 1:
        return True
    if op.target is aten.slice_backward.default:
        return bool(op.arguments["dim"] % len(op.outputs[0].shape))
    maps = axis_maps(op)
    return maps is not None and all(
        axes[0] == 0 if value in rows else 0 not in axes or value.shape[axes.index(0)] == 1
        for value, axes in zip(op.inputs, maps, strict=True)
    )


def _copies(op: Op, is_order: Callable[[Value], bool], makers: Makers) -> int:
    """For `x[order // n]`, n. With the rows left in their order, that is n copies of each row of x."""
    if len(op.args[1]) != 1:
        return 0
    x, (index,), *_ = op.args
    division = _maker(index, aten.floor_divide.default, makers)
    order, copies = division.args if division else (index, 1)
    return copies if is_order(order) and type(copies) is int and x.shape[0] * copies == order.shape[0] else 0
