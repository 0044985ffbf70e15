"""The Vulkan backend's kernels and copies beside torch's, on the same card where CUDA drives it too."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from potluck.backends.interface import Split
from potluck.backends.regions import allocate_regions, free_regions
from potluck.backends.vulkan.handwritten import VulkanBackend
from potluck.bench import scheduler
from potluck.bench.scheduler_models import random_model
from potluck.bench.scheduler_rows import Row, in_turn
from potluck.devices.listing import Device
from potluck.errors import Error
from potluck.inference.api import schedule
from potluck.ir.ops import Op, Value, aten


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


@contextlib.contextmanager
def bound(
    backend: VulkanBackend, split: Split, inputs: Sequence[torch.Tensor]
) -> Iterator[tuple[Callable[[], None], Callable[[], torch.Tensor], int]]:
    """A split's replay, a function that fetches its first output, and its number of dispatches."""
    lowering = backend.lower(split)
    values = (*split.inputs, *split.outputs)
    with contextlib.ExitStack() as stack:
        sizes = [value.nbytes for value in values] + [life.nbytes for life in lowering.temporaries]
        places = allocate_regions(backend, sizes)
        stack.callback(free_regions, backend, places)
        regions, scratch = dict(zip(values, places, strict=False)), places[len(values) :]
        replay = backend.bind(lowering, regions, scratch)
        stack.callback(replay.close)
        for value, tensor in zip(split.inputs, inputs, strict=True):
            backend.upload(regions[value], tensor.cpu())
        yield replay, lambda: backend.download(regions[split.outputs[0]], split.outputs[0])(), lowering.steps


class _Bench:
    def __init__(self, backend: VulkanBackend, peer: str, sizes: Sizes) -> None:
        self.backend, self.peer, self.sizes = backend, peer, sizes
        self.peer_name = f"torch on {peer}"

    def row(self, case: str, work: float, seconds: Sequence[float], unit: str, target: float | None) -> Row:
        """Targets are set against CUDA, at full size."""
        aimed = self.peer != "cpu" and self.sizes != SMALL
        return Row(
            case, work / seconds[0], self.peer_name, work / seconds[1], unit, target if aimed else None
        )

    def race(self, ours: Callable[[], object], theirs: Callable[[], object]) -> list[float]:
        """Seconds a call of each."""

        def repeated(call: Callable[[], object], wait: Callable[[], None]) -> Callable[[], None]:
            def run() -> None:
                for _ in range(self.sizes.calls):
                    call()
                wait()

            return run

        runs = repeated(ours, self.backend.synchronize), repeated(theirs, self.wait_for_peer)
        end = time.perf_counter() + self.sizes.warm_seconds  # A GPU's clock starts low.
        while time.perf_counter() < end:
            runs[0]()
        return [seconds / self.sizes.calls for seconds in in_turn(*runs, rounds=self.sizes.rounds)]

    def wait_for_peer(self) -> None:
        if self.peer != "cpu":
            torch.cuda.synchronize(self.peer)

    def kernel(
        self, inputs: Sequence[Value], ops: Sequence[Op], eager: Callable[..., torch.Tensor]
    ) -> tuple[list[float], int]:
        """Seconds a call of each, and our dispatches, once the results are seen to agree."""
        tensors = [torch.randn(value.shape, dtype=value.dtype, device=self.peer) for value in inputs]
        with bound(self.backend, Split(tuple(ops), tuple(inputs), ops[-1].outputs), tensors) as (
            replay,
            fetch,
            steps,
        ):
            replay()
            expected = eager(*tensors)
            error = (fetch().to(self.peer) - expected).abs().max() / expected.abs().max()
            if not error <= (1e-4 if expected.dtype == torch.float32 else 4e-3):
                raise Error(f"{ops[-1].name} on {self.backend.id} is off by {error:.2g}. Try a newer driver.")
            return self.race(replay, lambda: eager(*tensors)), steps

    def product(self, m: int, n: int, dtype: torch.dtype) -> list[float]:
        x, weight = Value("x", (m, n), dtype), Value("weight", (n, n), dtype)
        op = Op(aten.linear.default, (x, weight), {}, (Value("y", (m, n), dtype),))
        return self.kernel([x, weight], [op], torch.nn.functional.linear)[0]

    def products(self) -> Iterator[Row]:
        n = self.sizes.matrix
        yield self.row(
            f"matmul, {n} cubed, fp32", 2e-9 * n**3, self.product(n, n, torch.float32), "GFLOP/s", 0.75
        )
        yield self.row(
            f"matmul, {n} cubed, fp16", 2e-9 * n**3, self.product(n, n, torch.float16), "GFLOP/s", 0.43
        )
        n = self.sizes.weight
        yield self.row(
            f"matrix-vector, {n} squared, fp16", 2e-9 * n**2, self.product(1, n, torch.float16), "GB/s", 0.9
        )

    def elementwise(self) -> Iterator[Row]:
        a, b, total, gap, result = (Value("v", (self.sizes.elements,), torch.float32) for _ in range(5))
        add, subtract = Op(aten.add.Tensor, (a, b), {}, (total,)), Op(aten.sub.Tensor, (a, b), {}, (gap,))
        work, size = 3e-9 * a.nbytes, f"2^{int(math.log2(a.numel))} elements"
        yield self.row(f"a + b, {size}", work, self.kernel([a, b], [add], torch.add)[0], "GB/s", 0.9)
        ops = [add, subtract, Op(aten.mul.Tensor, (total, gap), {}, (result,))]
        seconds, steps = self.kernel([a, b], ops, lambda a, b: (a + b) * (a - b))
        yield self.row(f"(a + b) * (a - b), {size}, dispatches: {steps}", work, seconds, "GB/s", 2)

    def small_operations(self) -> Iterator[Row]:
        """Each is an output, so that none is fused, and each waits for the one before."""
        values = [Value("v", (1024,), torch.float32) for _ in range(self.sizes.chain + 1)]
        ops = [Op(aten.add.Tensor, (x, 1.0), {}, (y,)) for x, y in itertools.pairwise(values)]
        start = torch.zeros(1024, device=self.peer)

        def eager() -> None:
            x = start
            for _ in ops:
                x = x + 1.0

        with bound(self.backend, Split(tuple(ops), (values[0],), tuple(values[1:])), [start]) as (
            replay,
            _,
            steps,
        ):
            ours, theirs = (1e6 * seconds / steps for seconds in self.race(replay, eager))
        yield Row(
            "replaying a small operation", ours, f"eager {self.peer_name}", theirs, "us", lower_is_better=True
        )
        if self.peer != "cpu":
            yield Row("replaying a small operation", ours, "the budget", 3.0, "us", 1, lower_is_better=True)

    def copies(self) -> Iterator[Row]:
        backend, value = self.backend, Value("v", (self.sizes.copy_bytes,), torch.uint8)
        there, work = torch.zeros(value.shape, dtype=value.dtype, device=self.peer), 1e-9 * value.nbytes
        ordinary = torch.zeros(value.shape, dtype=value.dtype)
        theirs = ordinary.pin_memory() if self.peer != "cpu" else ordinary.clone()
        with contextlib.ExitStack() as stack:
            (region,) = allocate_regions(backend, [value.nbytes])
            stack.callback(free_regions, backend, [region])
            if (ours := backend.pinned(value)) is not None:
                seconds = self.race(
                    lambda: backend.upload(region, ours), lambda: there.copy_(theirs, non_blocking=True)
                )
                yield self.row("upload, pinned memory", work, seconds, "GB/s", 0.85)
            seconds = self.race(
                lambda: backend.upload(region, ordinary), lambda: there.copy_(theirs, non_blocking=True)
            )
            yield self.row("upload, ordinary memory, against pinned", work, seconds, "GB/s", 0.85)
            seconds = self.race(lambda: backend.upload(region, ordinary), lambda: there.copy_(ordinary))
            yield self.row("upload, ordinary memory", work, seconds, "GB/s", None)
            seconds = self.race(lambda: backend.download(region, value)(), lambda: theirs.copy_(there))
            yield self.row("download to a new tensor, against pinned", work, seconds, "GB/s", 0.85)

    def forward(self, name: str) -> Row:
        """Batch 1, 128 tokens, fp16. Ours starts and ends on the host; torch's stays on the card."""
        model, peer_model = (
            random_model(name, torch.float16, "cpu"),
            random_model(name, torch.float16, self.peer),
        )
        ids = torch.randint(model.config.vocab_size, (1, 128))
        peer_ids = ids.to(self.peer)

        def eager() -> None:
            peer_model(peer_ids, use_cache=False)
            self.wait_for_peer()

        with schedule(model, devices=self.backend.id) as program, torch.no_grad():
            return self.row(
                f"{name} forward, 128 tokens, fp16", 1, self.race(lambda: program(ids), eager), "calls/s", 2
            )


def rows(index: int, sizes: Sizes, models: Sequence[str] = ()) -> Iterator[Row]:
    """The rows of `vulkan:index`. The peer is the CUDA device of the same name, or else the CPU."""
    backend, tf32 = VulkanBackend(index), torch.get_float32_matmul_precision()
    same = [
        i for i in range(torch.cuda.device_count()) if backend.name.startswith(torch.cuda.get_device_name(i))
    ]
    bench = _Bench(backend, f"cuda:{same[0]}" if same else "cpu", sizes)
    torch.set_float32_matmul_precision("highest")
    try:
        for group in (bench.products, bench.elementwise, bench.small_operations, bench.copies):
            yield from group()
        yield from map(bench.forward, models)
    finally:
        torch.set_float32_matmul_precision(tf32)
        backend.close()


def device_rows(device: Device, small: bool) -> Iterator[Row]:
    """A software driver always gets small sizes. Models are left out without the `text` extra."""
    small = small or device.type == "software"
    with_models = not small and find_spec("transformers") is not None
    if device.kind == "vulkan":
        yield from rows(
            int(device.id.partition(":")[2]), SMALL if small else Sizes(), ("gpt2", "minilm") * with_models
        )
    elif with_models:
        yield from scheduler.rows(device.id)
    elif device.kind == "cpu":
        yield from scheduler.planning(200 if small else 2000)
