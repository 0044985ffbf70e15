"""Fuse a training step's element-wise operations, which on a GPU cost about as much as its products.

A chain is a run of operations over one shape, or over its rows: norms, activations, rotary embeddings, casts,
and the gradients of those. It becomes one Triton kernel that takes whole rows. The kernel rounds wherever the
operations did, so they are its reference. A product that is only added to another is summed into that one.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch

from potluck.backends.interface import Split
from potluck.backends.torch.cuda_quantized import quantized_linear, quantized_linear_backward
from potluck.backends.torch.memory import is_view
from potluck.ir.graph import readers
from potluck.ir.ops import Op, Value, aten
from potluck.ir.sizes import Varying

RANK = 4  # Of a chain's shape, at most.
WIDEST_SUM = 16384  # A row that is summed lies in registers whole.
MIRRORED = "mirrored_"  # Before a name: its value half a row away.
_MOST_TENSORS, _MOST_WAITING = 16, 64
_TYPES = {torch.float32: "tl.float32", torch.float16: "tl.float16", torch.bfloat16: "tl.bfloat16"}
_FORMULAS: dict[Any, str] = {
    **dict.fromkeys([aten.add.Tensor, aten.add.Scalar], "{0} + {1}"),
    **dict.fromkeys([aten.sub.Tensor, aten.sub.Scalar], "{0} - {1}"),
    **dict.fromkeys([aten.mul.Tensor, aten.mul.Scalar], "{0} * {1}"),
    **dict.fromkeys([aten.div.Tensor, aten.div.Scalar], "{0} / {1}"),
    aten.neg.default: "-{0}",
    aten.rsqrt.default: "tl.rsqrt({0})",
    aten.silu.default: "{0} * tl.sigmoid({0})",
    aten.silu_backward.default: "{0} * tl.sigmoid({1}) * (1 + {1} * (1 - tl.sigmoid({1})))",
}
_SUM = "tl.sum(tl.where(inside, {0}, 0.0), 1)[:, None]"
_OWN_MEMORY = (aten.mm.default, aten.add.Tensor, quantized_linear, quantized_linear_backward)


@dataclass(frozen=True)
class Chain:
    """The kernel's arguments are the tensors x0, x1 and so on, then the numbers c0, c1 and so on."""

    shape: tuple[int, ...]
    lines: tuple[str, ...]  # Each gives a new name a value in fp32.
    results: tuple[tuple[str, tuple[int, ...], torch.dtype], ...]
    sums: bool
    overwrites: tuple[int | None, ...] = ()  # For each result, the tensor whose memory it takes, if any.


def run_chain(*arguments: Any, **options: Any) -> Any:
    return import_module("potluck.backends.torch.triton.chains").run(*arguments, **options)


def swap_halves(x: torch.Tensor, negated: int, out: torch.Tensor | None = None) -> list[torch.Tensor]:
    """Of each row, as in a rotary embedding or its gradient. The result's half number `negated` is."""
    halves = x.chunk(2, -1)[::-1]
    return [torch.cat([-half if i == negated else half for i, half in enumerate(halves)], -1, out=out)]


def add_product(
    y: torch.Tensor, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None
) -> list[torch.Tensor]:
    """`y + a @ b`, in y's own memory if there is no `out`."""
    flat = y.reshape(len(a), b.shape[1])
    total = flat.addmm_(a, b) if out is None else torch.addmm(flat, a, b, out=out.view(flat.shape))
    return [total.reshape(y.shape)]


def with_chains(split: Split) -> Split:
    written = {value for op in split.ops for value in op.written}
    for op in filter(is_view, split.ops):
        written.update(op.outputs if op.inputs[0] in written else ())
    ops = list(_summing_products(split, written))
    ops = list(_swapping_halves(ops, split.outputs, written))
    ops = list(_beside_readers(list(_repeating_activations(ops, split.outputs, written))))
    last_read = {value: i for i, op in enumerate(ops) for value in op.inputs}
    last_read |= dict.fromkeys(split.outputs, len(ops))
    fused: list[Op] = []
    chain: list[Op] = []

    def close(end: int) -> None:
        worth = sum(not is_view(op) for op in chain) > 1
        fused.extend([_as_one(chain, lambda value: last_read.get(value, 0) >= end)] if worth else chain)
        chain.clear()

    for i, op in enumerate(ops):
        follows = any(link.outputs[0] in op.inputs for link in chain)
        if is_view(op) and not (follows or op.written):
            fused.append(op)
        elif _formula(op) is None:
            close(i)
            fused.append(op)
        elif chain and not follows and op.outputs[0].numel * 64 <= max(x.outputs[0].numel for x in chain):
            (chain if _shape([*chain, op]) else fused).append(op)  # Such as a norm's weight, being cast.
        else:
            if not _shape([*chain, op]):
                close(i)
            (chain if _shape([*chain, op]) else fused).append(op)
    close(len(ops))
    return split if fused == list(split.ops) else replace(split, ops=tuple(fused))


def _swapping_halves(ops: list[Op], outputs: Sequence[Value], written: set[Value]) -> Iterator[Op]:
    makers = {value: op for op in ops for value in op.outputs}
    reads = Counter([*outputs, *(value for op in ops for value in op.inputs)])

    def made(x: Value, target: Any) -> Op | None:
        return makers[x] if x in makers and makers[x].target is target and reads[x] == 1 else None

    new: dict[Op, Op | None] = {}
    for op in ops:
        for negated in (0, 1) if op.target is aten.cat.default and len(op.inputs) == 2 else ():
            if not (neg := made(op.inputs[negated], aten.neg.default)):
                continue
            high, low = (
                made(neg.args[0] if i == negated else op.inputs[i], aten.slice.Tensor) for i in (0, 1)
            )
            if not (high and low):
                continue
            x, (*outer, width) = low.args[0], op.outputs[0].shape
            halves = (x, len(outer), width // 2, width, 1), (x, len(outer), 0, width // 2, 1)
            is_halved = (high.args, low.args) == halves and width % 2 == 0
            if is_halved and x.shape == (*outer, width) and x not in written:
                new |= dict.fromkeys([high, low, neg])
                new[op] = replace(op, target=swap_halves, args=(x, negated), kwargs={})
    return filter(None, (new.get(op, op) for op in ops))


def _repeating_activations(ops: list[Op], outputs: Sequence[Value], written: set[Value]) -> Iterator[Op]:
    """Each chain makes an activation for itself, where its gradient keeps the input in memory anyway."""
    read_by = readers(ops)
    repeated = {
        op.outputs[0]: op
        for op in ops
        if op.target is aten.silu.default
        and _formula(op)
        and not (op.outputs[0] in outputs or op.args[0] in written)
        and all(each.target is aten.mul.Tensor and _formula(each) for each in read_by.get(op.outputs[0], ()))
        and any(each.target is aten.silu_backward.default for each in read_by[op.args[0]])
    }
    for op in ops:
        new = {value: replace(value) for value in op.inputs if value in repeated}
        yield from (replace(repeated[value], outputs=(own,)) for value, own in new.items())
        if not (op.outputs and op.outputs[0] in repeated):
            yield op.reading(new) if new else op


def _beside_readers(ops: list[Op]) -> Iterator[Op]:
    """An operation waits for its first reader, if they could share a chain and that takes no more memory."""
    first_reader = {value: op for op in reversed(ops) for value in op.inputs}
    waiting: dict[Value, Op] = {}

    def due(op: Op) -> Iterator[Op]:
        for value in op.inputs:
            if value in waiting:
                yield from due(waiting.pop(value))
        yield op

    for op in ops:
        reader = first_reader.get(op.outputs[0]) if _formula(op) and len(waiting) < _MOST_WAITING else None
        if reader and _formula(reader):
            waiting[op.outputs[0]] = op
            continue
        for value in [] if _formula(op) or is_view(op) else list(waiting):
            if value in waiting and (op.written or _holds_more(waiting[value], waiting)):
                yield from due(waiting.pop(value))
        yield from due(op)


def _holds_more(op: Op, waiting: Container[Value]) -> bool:
    return any(x in waiting for x in op.inputs) or sum(x.nbytes for x in op.inputs) > op.outputs[0].nbytes


def _summing_products(split: Split, written: set[Value]) -> Iterator[Op]:
    makers = {value: op for op in split.ops for value in op.outputs}
    reads = Counter([*split.outputs, *(value for op in split.ops for value in op.inputs)])

    def only_for(x: Value) -> list[Op]:
        """What made x, after any reshaping of that, if nothing else reads them."""
        if reads[x] > 1 or x not in makers:
            return []
        before = only_for(makers[x].args[0]) if makers[x].target is aten.view.default else [None]
        return [op for op in (makers[x], *before) if op] if before else []

    new: dict[Op, Op | None] = {}
    for op in split.ops:
        like = [(value.shape, value.dtype) for value in (*op.inputs, *op.outputs)]
        if op.target is aten.add.Tensor and not op.kwargs and like == like[:1] * 3 and like[0][1] in _TYPES:
            for x, y in (op.inputs, op.inputs[::-1]):
                product, other = only_for(x), only_for(y)
                if not (product and other and product[-1].target is aten.mm.default):
                    continue
                if other[-1].target in _OWN_MEMORY and written.isdisjoint(product[-1].inputs):
                    new |= dict.fromkeys(product)
                    new[op] = replace(op, target=add_product, args=(y, *product[-1].args))
                    break
    return filter(None, (new.get(op, op) for op in split.ops))


def _formula(op: Op) -> str | None:
    """With a field for each argument that it reads."""
    if not all(value.dtype in _TYPES and value.numel for value in (*op.inputs, *op.outputs)):
        return None
    if op.target in (aten._to_copy.default, aten.expand.default):
        return "{0}"
    if op.target is swap_halves:
        first, second = ("-" * (op.args[1] == half) + MIRRORED + "{0}" for half in (0, 1))
        return f"tl.where(column < WIDTH // 2, {first}, {second})"
    if op.kwargs:
        return None
    if op.target is aten.pow.Tensor_Scalar and op.args[1] in (1, 2, 3):
        return " * ".join(["{0}"] * int(op.args[1]))
    if op.target in (aten.sum.dim_IntList, aten.mean.dim):
        (*_, width), rank = op.args[0].shape or (0,), len(op.args[0].shape)
        last = len(op.args) == 3 and op.args[2] and list(op.args[1] or ()) in ([-1], [rank - 1])
        return _SUM + " / WIDTH" * (op.target is aten.mean.dim) if last and 1 < width <= WIDEST_SUM else None
    return _FORMULAS.get(op.target) if len(op.args) <= 2 else None


def _is_sum(op: Op) -> bool:
    return op.target in (aten.sum.dim_IntList, aten.mean.dim)


def _shape(chain: list[Op]) -> tuple[int, ...] | None:
    """What one kernel for these operations would run over, if there can be one."""
    spaces = [op.args[0].shape if _is_sum(op) else op.outputs[0].shape for op in chain]
    if not all(1 < len(space) <= RANK for space in spaces):
        return None
    shape = max(spaces, key=lambda space: space[-1])
    alike = all(space in (shape, (*shape[:-1], 1)) for space in spaces)
    given = {value for op in chain for value in op.inputs}.difference(op.outputs[0] for op in chain)
    # A width that varies would need a kernel for each.
    return shape if alike and type(shape[-1]) is not Varying and len(given) <= _MOST_TENSORS else None


def _as_one(chain: list[Op], is_needed: Callable[[Value], bool]) -> Op:
    names: dict[Value, str] = {}
    tensors: list[Value] = []
    numbers: list[float] = []
    lines: list[str] = []

    def name(argument: Value | float) -> str:
        if not isinstance(argument, Value):
            numbers.append(float(argument))
            return f"c{len(numbers) - 1}"
        if argument not in names:
            names[argument] = f"x{len(tensors)}"
            tensors.append(argument)
        return names[argument]

    for op in chain:
        (out,), formula = op.outputs, _formula(op) or ""
        text = formula.format(*map(name, op.args[: 2 if "{1}" in formula else 1]))
        names[out] = f"v{len(lines)}"
        rounding = "" if out.dtype == torch.float32 else f".to({_TYPES[out.dtype]}).to(tl.float32)"
        lines.append(f"{names[out]} = ({text}){rounding}")
    outputs = tuple(op.outputs[0] for op in chain if is_needed(op.outputs[0]))
    results = tuple((names[value], value.shape, value.dtype) for value in outputs)
    kernel = Chain(_shape(chain) or (), tuple(lines), results, any(map(_is_sum, chain)))
    return Op(run_chain, (kernel, tensors, numbers), {}, outputs, chain[0].module)
