"""A Vulkan device's kernels and copies beside torch's, on the same card where CUDA drives it too."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from potluck.backends.interface import Backend, Region, Replay, Split
from potluck.backends.registry import open_backend
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import Call, medians, rival_device, timer, waiter, warm_up
from potluck.errors import Error
from potluck.ir.ops import Op, Value, aten
from potluck.runtime.tensors import allocate_bytes, free_tensors

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 1.6e-2}  # Of the largest result.
_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Sizes:
    matrix: int = 4096
    weight: int = 16384  # Each side of the matrix that meets a vector: far more than any cache.
    elements: int = 1 << 27
    copy_bytes: int = 48 << 20
    chain: int = 1000
    calls: int = 10  # In each timing, which ends with one wait.
    rounds: int = 9
    warm_seconds: float = 1.0


SMALL = Sizes(128, 512, 1 << 18, 2 << 20, chain=20, calls=1, rounds=3, warm_seconds=0.0)


@dataclass(frozen=True)
class Bound:
    replay: Replay
    regions: dict[Value, Region]
    dispatches: int


@contextmanager
def bound(
    backend: Backend, ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Iterator[Bound]:
    """Operations that are ready to replay on any backend, without the compiler's passes."""
    lowering, values = backend.lower(Split(tuple(ops), tuple(inputs), tuple(outputs))), (*inputs, *outputs)
    sizes = [*map(backend.size_of, values), *(life.nbytes for life in lowering.temporaries)]
    with _regions(backend, sizes) as places:
        regions = dict(zip(values, places, strict=False))
        with closing(backend.bind(lowering, regions, places[len(values) :])) as replay:
            yield Bound(replay, regions, lowering.steps)


@contextmanager
def _regions(backend: Backend, sizes: Sequence[int]) -> Iterator[list[Region]]:
    tensors = allocate_bytes(backend, sizes)
    try:
        yield [tensor.region for tensor in tensors]
    finally:
        free_tensors(tensors)


def rows(device: str, sizes: Sizes) -> Iterator[Row]:
    """The rival is torch on the same card, or else on the CPU. It may not round fp32 to TF32."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with closing(open_backend(device)) as backend:
            bench = _Bench(backend, rival_device(device) or "cpu", sizes)
            for group in (bench.products, bench.elementwise, bench.small_operations, bench.copies):
                yield from group()
    finally:
        torch.set_float32_matmul_precision(precision)


@dataclass(frozen=True)
class _Bench:
    backend: Any  # A Vulkan one, for `pinned`.
    rival: str
    sizes: Sizes

    def row(self, case: str, unit: str, work: float, seconds: Sequence[float], target: float | None) -> Row:
        """Targets are set against CUDA, at full size."""
        target = target if self.rival != "cpu" and self.sizes != SMALL else None
        return Row(case, unit, work / seconds[0], f"torch on {self.rival}", work / seconds[1], target)

    def race(self, ours: Call, theirs: Call) -> list[float]:
        """Seconds a call of each."""
        first = timer(ours, self.backend.synchronize, self.sizes.calls)
        warm_up(first, self.sizes.warm_seconds)
        return medians(first, timer(theirs, waiter(self.rival), self.sizes.calls), rounds=self.sizes.rounds)

    def kernel(
        self, inputs: Sequence[Value], ops: Sequence[Op], eager: Callable[..., torch.Tensor]
    ) -> tuple[list[float], int]:
        """Seconds a call of each, and our dispatches, once the results are seen to agree."""
        tensors = [torch.randn(value.shape, dtype=value.dtype, device=self.rival) for value in inputs]
        (output,) = ops[-1].outputs
        with bound(self.backend, ops, inputs, [output]) as split:
            for value, tensor in zip(inputs, tensors, strict=True):
                self.backend.upload(split.regions[value], tensor.cpu())
            split.replay()
            found, expected = self.backend.download(split.regions[output], output)(), eager(*tensors)
            error = (found.to(self.rival) - expected).abs().max() / expected.abs().max()
            if not error <= _TOLERANCES[expected.dtype]:
                raise Error(f"{ops[-1].name} on {self.backend.id} is off by {error:.2g}. Try a newer driver.")
            return self.race(split.replay, lambda: eager(*tensors)), split.dispatches

    def product(self, m: int, n: int, dtype: torch.dtype) -> list[float]:
        x, weight = Value("x", (m, n), dtype), Value("weight", (n, n), dtype)
        op = Op(aten.linear.default, (x, weight), {}, (Value("y", (m, n), dtype),))
        return self.kernel([x, weight], [op], torch.nn.functional.linear)[0]

    def products(self) -> Iterator[Row]:
        n, limits = self.sizes.matrix, self.backend.limits
        case, work = f"matmul, {n} cubed", 2e-9 * n**3
        single = self.product(n, n, torch.float32)
        yield self.row(f"{case}, fp32", "GFLOP/s", work, single, 0.75)
        if limits.cooperative:
            for name, dtype in _HALVES.items():
                yield self.row(f"{case}, {name}", "GFLOP/s", work, self.product(n, n, dtype), 0.43)
            yield self.few_rows("16 rows", 16, "fp16", None)
        # Where the device has matrix units, this is what POTLUCK_VULKAN_COOPERATIVE=0 gives.
        self.backend.limits = replace(limits, cooperative=None, cooperative_bf16=False)
        for name, dtype in _HALVES.items():  # Only in fp32 does torch do without matrix units too.
            seconds = [self.product(n, n, dtype)[0], single[1]]
            yield self.row(f"{case}, {name}, no matrix units, against fp32", "GFLOP/s", work, seconds, 0.85)
        yield self.few_rows("8 rows, no matrix units", 8, "fp16", None)
        self.backend.limits = limits
        for name in _HALVES:
            yield self.few_rows("matrix-vector", 1, name, 0.9)

    def few_rows(self, case: str, m: int, half: str, target: float | None) -> Row:
        n = self.sizes.weight
        seconds = self.product(m, n, _HALVES[half])
        return self.row(f"{case}, {n} squared, {half}", "GB/s", 2e-9 * n**2, seconds, target)

    def elementwise(self) -> Iterator[Row]:
        a, b, total, gap, result = (Value("v", (self.sizes.elements,), torch.float32) for _ in range(5))
        add, subtract = Op(aten.add.Tensor, (a, b), {}, (total,)), Op(aten.sub.Tensor, (a, b), {}, (gap,))
        work, size = 3e-9 * a.nbytes, f"2^{int(math.log2(a.numel))} elements"
        yield self.row(f"a + b, {size}", "GB/s", work, self.kernel([a, b], [add], torch.add)[0], 0.9)
        ops = [add, subtract, Op(aten.mul.Tensor, (total, gap), {}, (result,))]
        seconds, steps = self.kernel([a, b], ops, lambda a, b: (a + b) * (a - b))
        yield self.row(f"(a + b) * (a - b), {size}, dispatches: {steps}", "GB/s", work, seconds, 2)

    def small_operations(self) -> Iterator[Row]:
        """Each is an output, so that none is fused, and each waits for the one before."""
        values = [Value("v", (1024,), torch.float32) for _ in range(self.sizes.chain + 1)]
        ops = [Op(aten.add.Tensor, (x, 1.0), {}, (y,)) for x, y in itertools.pairwise(values)]
        start = torch.zeros(1024, device=self.rival)

        def eager() -> None:
            x = start
            for _ in ops:
                x = x + 1.0

        with bound(self.backend, ops, values[:1], values[1:]) as split:
            self.backend.upload(split.regions[values[0]], start.cpu())
            ours, theirs = (1e6 * seconds / split.dispatches for seconds in self.race(split.replay, eager))
        case = "replaying a small operation"
        yield Row(case, "us", ours, f"eager torch on {self.rival}", theirs, lower_is_better=True)
        if self.rival != "cpu":
            yield Row(case, "us", ours, "the budget", 3.0, 1, lower_is_better=True)

    def copies(self) -> Iterator[Row]:
        value = Value("v", (self.sizes.copy_bytes,), torch.uint8)
        plain = torch.zeros(value.shape, dtype=value.dtype)
        there = plain.to(self.rival, copy=True)
        pinned = plain.pin_memory() if self.rival != "cpu" else plain.clone()
        from_pinned = partial(there.copy_, pinned, non_blocking=True)

        def row(case: str, ours: Call, theirs: Call, target: float | None = 0.85) -> Row:
            return self.row(case, "GB/s", 1e-9 * value.nbytes, self.race(ours, theirs), target)

        with _regions(self.backend, [value.nbytes]) as (region,):
            upload = partial(self.backend.upload, region)
            download = partial(self.backend.download, region, value)
            if (mapped := self.backend.pinned(value)) is not None:
                yield row("upload, pinned memory", lambda: upload(mapped), from_pinned)
            yield row("upload, ordinary memory, against pinned", lambda: upload(plain), from_pinned)
            yield row("upload, ordinary memory", lambda: upload(plain), lambda: there.copy_(plain), None)
            to_pinned = partial(pinned.copy_, there)
            yield row("download to a new tensor, against pinned", lambda: download()(), to_pinned)
