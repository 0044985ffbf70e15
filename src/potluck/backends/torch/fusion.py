"""Replace runs of a split's operations with fewer: those of `triton.layers`, or on the CPU, torch's."""

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import torch

from potluck.backends.interface import Split
from potluck.backends.torch import cpu_attention, cpu_sampling
from potluck.backends.torch.chains import with_chains
from potluck.backends.torch.cuda_quantized import KERNELS, few_rows, quantized_matvec
from potluck.backends.torch.in_place import with_accumulations, with_overwrites
from potluck.backends.torch.memory import is_view
from potluck.devices.kernels import require_triton
from potluck.devices.verdicts import until_next_verdict
from potluck.errors import Error
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGED_ATTENTION
from potluck.ir.experts import EXPERT_LINEAR
from potluck.ir.ops import Block, Op, Value, aten, blocks_in, unrolled, values_in
from potluck.ir.penalties import PENALIZE
from potluck.ir.sampling import SAMPLE
from potluck.ir.sizes import Varying
from potluck.weights.cross_entropy import LINEAR_CROSS_ENTROPY
from potluck.weights.kernels.cpu import quantized_linear
from potluck.weights.operations import QUANTIZED_LINEAR, has_cpu_kernels

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_LINEARS = (aten.linear.default, QUANTIZED_LINEAR)
_IN_RUNS = {
    ATTENTION: cpu_attention.attention_and_normalizer,
    ATTENTION_BACKWARD: cpu_attention.attention_backward,
}
_SMALL = 8192  # Elements.
_SIBLINGS = 3  # Linear layers, or jobs, in one launch.


def matvec(*arguments: Any, **options: Any) -> Any:
    return import_module("potluck.backends.torch.triton.layers").matvec(*arguments, **options)


def silu_times(*arguments: Any, **options: Any) -> Any:
    return import_module("potluck.backends.torch.triton.layers").silu_times(*arguments, **options)


def rotate_and_store(*arguments: Any, **options: Any) -> Any:
    return import_module("potluck.backends.torch.triton.layers").rotate_and_store(*arguments, **options)


def sample(*arguments: Any, **options: Any) -> Any:
    return import_module("potluck.backends.torch.triton.sampling").sample(*arguments, **options)


def penalize(*arguments: Any, **options: Any) -> Any:
    return import_module("potluck.backends.torch.triton.sampling").penalize(*arguments, **options)


def expert_linear(*arguments: Any, **options: Any) -> Any:
    return import_module("potluck.backends.torch.triton.experts").expert_linear(*arguments, **options)


class _Job(NamedTuple):
    """An argument of `rotate_and_store`: a rotary embedding, a write to a cache, or one after the other."""

    x: Value
    cos: Value | None = None
    sin: Value | None = None
    cache: Value | None = None
    slots: Value | None = None


class _Jobs(Op):
    """A call of `rotate_and_store`."""

    @property
    def written(self) -> tuple[Value, ...]:
        return tuple(job.cache for job in self.args if job.cache)


@until_next_verdict
def has_triton(device: torch.device) -> bool:
    try:
        require_triton(device)
    except Error as error:
        warnings.warn(f"Decoding and attention on {device} are slower: {error}", stacklevel=2)
        return False
    return True


# A graph that streams calls one block from many splits.
_rewritten: weakref.WeakKeyDictionary[Block, dict[Any, Block | None]] = weakref.WeakKeyDictionary()


def _in_blocks_too(rewrite: Callable[[Split], Split]) -> Callable[[Split], Split]:
    @functools.wraps(rewrite)
    def whole(split: Split) -> Split:
        new = {}
        for block in blocks_in(split.ops):
            if rewrite not in (known := _rewritten.setdefault(block, {})):
                body = rewrite(given := Split(block.ops, block.inputs, block.outputs))
                known[rewrite] = None if body is given else replace(block, ops=body.ops)
            if rewritten := known[rewrite]:
                new[block] = rewritten
        calls = tuple(replace(op, target=new[op.target]) if op.target in new else op for op in split.ops)
        return rewrite(replace(split, ops=calls) if new else split)

    return whole


def _trains(split: Split) -> bool:
    targets = {op.target for op in unrolled(split.ops)}
    return (
        split.trains or LINEAR_CROSS_ENTROPY in targets or any("_backward" in str(each) for each in targets)
    )


def fuse(split: Split) -> Split:
    """The same split if nothing fuses."""
    return _with_chains(_with_kernels(split)) if _trains(split) else _with_kernels(split)


@_in_blocks_too
def _with_chains(split: Split) -> Split:
    return split if (chained := with_chains(split)) is split else with_overwrites(chained)


@_in_blocks_too
def _with_kernels(split: Split) -> Split:
    patterns = _Patterns(split)
    ops = [patterns.fused(op) or op for op in split.ops]
    if ops == list(split.ops):
        return split
    ops = _with_jobs_together(_needed(ops, split), patterns)
    return replace(split, ops=_with_siblings_together(ops, set(split.inputs)))


@_in_blocks_too
def with_fewer_calls(split: Split) -> Split:
    """For the CPU, where a small operation costs what calling it costs, and workers queue for the GIL."""
    patterns, ops = _Patterns(split), []
    reshaped: dict[Value, Value] = {}
    read = {*split.outputs, *(value for op in split.ops for value in op.inputs)}
    for op in split.ops:
        if _only_reshapes(op):
            (out,) = op.outputs
            reshaped[out] = reshaped.get(op.args[0], op.args[0])
            op = Op(aten.view.default, (reshaped[out], list(out.shape)), {}, op.outputs)
        elif (fused := patterns.fused(op)) and _only_rotates(fused) and op.outputs[0].numel <= _SMALL:
            op = replace(op, target=_rotary_by_matrix, args=fused.args[0][:3])
        elif op.target is ATTENTION and op.outputs[1] not in read and not op.arguments["dropout"]:
            op = replace(op, target=cpu_attention.attention, args=op.args[:7], outputs=op.outputs[:1])
        elif op.target in _IN_RUNS and not op.arguments["dropout"] and all(x.numel for x in op.inputs):
            op = replace(op, target=_IN_RUNS[op.target], args=op.args[:-2])
        elif op.target is PAGED_ATTENTION:
            op = replace(op, target=cpu_attention.paged_attention)
        elif op.target is SAMPLE:
            op = replace(op, target=cpu_sampling.sample)
        elif op.target is QUANTIZED_LINEAR and has_cpu_kernels():
            op = replace(op, target=_quantized_linear)
        ops.append(op)
    return with_accumulations(replace(split, ops=tuple(_needed(ops, split))))


def _quantized_linear(*arguments: Any) -> list[torch.Tensor]:
    return [quantized_linear(*arguments)]


def _only_reshapes(op: Op) -> bool:
    if op.target is aten.permute.default:
        moved = [axis for axis in op.args[1] if op.args[0].shape[axis] != 1]
        return moved == sorted(moved)
    return op.target is aten.view.default


def _only_rotates(op: Op) -> bool:
    return op.target is rotate_and_store and not op.written


def _rotary_by_matrix(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> list[torch.Tensor]:
    return [torch.addcmul(x * cos, x @ _quarter_turn(x.shape[-1], x.dtype), sin)]


@functools.cache
def _quarter_turn(width: int, dtype: torch.dtype) -> torch.Tensor:
    low, high = torch.eye(width, dtype=dtype, device="cpu").chunk(2, dim=1)
    return torch.cat([-high, low], dim=1)


def _needed(ops: list[Op], split: Split) -> list[Op]:
    needed, kept = set(split.outputs), []
    for op in reversed(ops):
        if op.written or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


class _Patterns:
    def __init__(self, split: Split) -> None:
        self._makers = {value: op for op in split.ops for value in op.outputs}
        self.reads = Counter([*split.outputs, *(value for op in split.ops for value in op.inputs)])
        self._written = {value for op in split.ops for value in op.written}
        for op in filter(is_view, split.ops):
            if op.inputs[0] in self._written and not op.written:
                self._written.update(op.outputs)

    def fused(self, op: Op) -> Op | None:
        if op.target is SAMPLE and op.outputs[0].numel:
            return replace(op, target=sample)
        if op.target is PENALIZE:
            return replace(op, target=penalize)
        if op.target is EXPERT_LINEAR and op.outputs[0].dtype in DTYPES and op.outputs[0].numel:
            return replace(op, target=expert_linear)
        if op.target is aten.index_copy_.default:
            return self._store(op)
        if op.target in KERNELS and op.outputs[0].dtype in DTYPES and op.outputs[0].numel:
            return self._arithmetic(op) or replace(op, target=KERNELS[op.target])
        return self._arithmetic(op)

    def _arithmetic(self, op: Op) -> Op | None:
        if op.target not in (*_LINEARS, aten.add.Tensor, aten.mul.Tensor):
            return None
        (out,), found = op.outputs, None
        if op.kwargs or out.dtype not in DTYPES or not 0 < out.numel < 2**30:
            return None
        if op.target in _LINEARS:
            found = self._matvec([op], None)
        elif len(op.args) == 2 and [value.shape for value in op.inputs] == [out.shape] * 2:
            rules: dict[Any, list[Any]] = {
                aten.add.Tensor: [self._rotary, self._residual],
                aten.mul.Tensor: [self._gated, self._silu_times],
            }
            matches = (rule(*op.args[::way]) for rule in rules.get(op.target, ()) for way in (1, -1))
            found = next(filter(None, matches), None)
        if found is None:
            return None
        new = (_Jobs if found[0] is rotate_and_store else Op)(found[0], found[1:], {}, op.outputs, op.module)
        # A fused operation reads its inputs later than they were read, so a write must not come between.
        dtypes = (out.dtype, torch.uint8) if new.target is quantized_matvec else (out.dtype,)
        sound = all(v.dtype in dtypes and v not in self._written for v in new.inputs)
        return new if sound else None

    def _made(self, value: Any, target: Any, shared: bool = False) -> Op | None:
        """The plain call of `target` that made a value, which nothing else may read unless `shared`."""
        op = self._makers.get(value) if isinstance(value, Value) else None
        return (
            op
            if op and op.target is target and not op.kwargs and (shared or self.reads[value] == 1)
            else None
        )

    def _linear(self, value: Any) -> Op | None:
        return self._made(value, aten.linear.default) or self._made(value, QUANTIZED_LINEAR)

    def _matvec(self, linears: list[Op], residual: Value | None) -> tuple[Any, ...] | None:
        x, target = linears[0].args[0], linears[0].target
        kernel, rows, parts = (
            (quantized_matvec, few_rows(linears[0].arguments["exact"]), 3)
            if target is QUANTIZED_LINEAR
            else (matvec, 1, 2)
        )
        layers = [tuple(op.arguments.values())[1 : 1 + parts] for op in linears]  # Weight, bias and format.
        if not 0 < x.numel <= rows * x.shape[-1]:
            return None
        if any(op.args[0] is not x or op.target is not target for op in linears):
            return None
        if any(
            len(weight.shape) != 2 or (bias and bias.shape != weight.shape[:1]) for weight, bias, *_ in layers
        ):
            return None
        norm = None
        if made := self._made(x, aten.rms_norm.default, shared=True):
            source, _, scale, eps = made.arguments.values()
            if scale and scale.shape == x.shape[-1:] and eps is not None:
                x, norm = source, (scale, eps)
        return kernel, x, norm, layers, len(layers) > 1, residual

    def _residual(self, residual: Value, y: Value) -> tuple[Any, ...] | None:
        linear = self._linear(y)
        return self._matvec([linear], residual) if linear else None

    def _gated(self, gate: Value, up: Value) -> tuple[Any, ...] | None:
        silu = self._made(gate, aten.silu.default)
        first, second = (self._linear(y) for y in (silu and silu.args[0], up))
        return self._matvec([first, second], None) if first and second else None

    def _silu_times(self, gate: Value, up: Value) -> tuple[Any, ...] | None:
        silu = self._made(gate, aten.silu.default)
        fixed = up.shape and type(up.shape[-1]) is not Varying
        return (silu_times, silu.args[0], up) if silu and fixed else None

    def _store(self, op: Op) -> Op | None:
        cache, axis, slots, x = op.arguments.values()
        if len(x.shape) != 4 or axis % 4 != 2 or x.dtype not in DTYPES or not 0 < x.numel < 2**30:
            return None
        if x in self._written or slots in self._written or type(x.shape[3]) is Varying or x.shape[3] > _SMALL:
            return None
        return _Jobs(rotate_and_store, (_Job(x, cache=cache, slots=slots),), {}, op.outputs, op.module)

    def _rotary(self, straight: Value, turned: Value) -> tuple[Any, ...] | None:
        first, second = self._made(straight, aten.mul.Tensor), self._made(turned, aten.mul.Tensor)
        if not (first and second and len(first.inputs) == len(second.inputs) == 2):
            return None
        (x, cos), (swapped, sin) = first.inputs, second.inputs
        cat = self._made(swapped, aten.cat.default)
        if not (
            cat and len(cat.inputs) == 2 and len(x.shape) == 4 and x.shape == swapped.shape == turned.shape
        ):
            return None
        negative, half = self._made(cat.inputs[0], aten.neg.default), x.shape[3] // 2
        high, low = (
            self._made(part, aten.slice.Tensor) for part in (negative and negative.args[0], cat.inputs[1])
        )
        if high and low and (high.args, low.args) == ((x, 3, half, 2 * half, 1), (x, 3, 0, half, 1)):
            return rotate_and_store, _Job(x, cos, sin)
        return None


def _with_jobs_together(ops: list[Op], patterns: _Patterns) -> list[Op]:
    """Rotary embeddings and writes to caches wait until something needs one, and then share a launch."""
    merged: list[Op] = []
    waiting: dict[Value, _Job] = {}  # By their results.

    def launch() -> None:
        if waiting:
            made = tuple(value for value, job in waiting.items() if not job.cache)
            merged.append(_Jobs(rotate_and_store, tuple(waiting.values()), {}, made))
        for value, job in waiting.items():
            if job.cache:
                merged.append(Op(aten.view.default, (job.cache, list(value.shape)), {}, (value,)))
        waiting.clear()

    for op in ops:
        if op.target is not rotate_and_store:
            if op.written or not waiting.keys().isdisjoint(op.inputs):
                launch()
            merged.append(op)
            continue
        (job,) = op.args
        if job.cache and job.x in waiting and not waiting[job.x].cache and patterns.reads[job.x] == 1:
            job = waiting.pop(job.x)._replace(cache=job.cache, slots=job.slots)
        unlike = any(other.x.shape[::2] != job.x.shape[::2] for other in waiting.values())
        if unlike or len(waiting) == _SIBLINGS or not waiting.keys().isdisjoint(values_in(job)):
            launch()
        waiting[op.outputs[0]] = job
    launch()
    return merged


def _with_siblings_together(ops: list[Op], given: set[Value]) -> tuple[Op, ...]:
    """Plain linear layers that read the same row, such as queries, keys and values, share a launch."""
    merged: list[Op] = []
    first: dict[Any, int] = {}
    for op in ops:
        plain = op.target in (matvec, quantized_matvec) and op.args[3:] == (False, None)
        if plain and given.issuperset(values_in(op.args[2])):
            x, norm, layers, *rest = op.args
            if (key := (op.target, x, norm)) in first and len(
                (earlier := merged[first[key]]).outputs
            ) < _SIBLINGS:
                arguments = (x, norm, earlier.args[2] + layers, *rest)
                merged[first[key]] = replace(earlier, args=arguments, outputs=earlier.outputs + op.outputs)
                continue
            first[key] = len(merged)
        merged.append(op)
    return tuple(merged)
