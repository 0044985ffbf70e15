"""How fast a device computes and copies: measured once through its backend, then read from disk."""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from potluck.backends.interface import Backend, Copy, InTurn, Region, Split
from potluck.backends.registry import open_backend
from potluck.ir.ops import Op, Value, aten
from potluck.storage import cache
from potluck.storage.disk import replacing
from potluck.waiting import waiting_for
from potluck.weights.formats import FORMATS
from potluck.weights.operations import QUANTIZED_LINEAR

VERSION = 1
# An idle H100 has a sixth of its clock under Vulkan. It is back after 0.3 s of work that has no gaps, and
# only after 1.6 s of runs that are each waited for.
_WAKING, _QUEUED = 0.4, 0.05  # Seconds: of work before a timing, and of each queue of it.


@dataclass(frozen=True)
class Rates:
    flops: float  # Of an fp32 matmul, a second.
    half_flops: float  # Of an fp16 one.
    bandwidth: float  # Bytes a second, of the device's own memory.
    transfer: float  # Bytes a second, to or from the host.
    launch: float  # Seconds for one small operation among many.
    latency: float  # Seconds to start a split and wait for it.
    link: float | None = None  # Bytes a second in one direction, of large copies from pinned memory.

    @property
    def streaming(self) -> float:
        return self.link or self.transfer


# Stands in where all devices are alike, so that no decision depends on their speed.
NOMINAL = Rates(1e11, 1e11, 2e10, 1e10, 5e-6, 5e-5)
# A card of the middle range, for a training step that is planned before any device is opened.
TYPICAL_GPU = Rates(1e13, 3e13, 3.5e11, 1e10, 5e-6, 5e-5)
# A fast card on a fast link. It computes more than most for each byte that crosses, so a choice of what to
# stream that suits it leaves few cards waiting.
FAST_GPU = Rates(1e14, 5e14, 2.5e12, 4e10, 5e-6, 5e-5)


def rates_of(backend: Backend) -> Rates:
    """Kept under $XDG_CACHE_HOME/potluck/rates, by the hardware's name. Delete a file to measure again."""
    path = rates_path(backend)
    rates = read_rates(path)
    if rates is None or rates.link is None:
        with waiting_for(f"measuring the speed of {backend.id}"):
            rates = measure(backend.id)
        with contextlib.suppress(OSError):  # With no cache to write to, each process measures.
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                stored = {"version": VERSION, "device": backend.name, "rates": asdict(rates)}
                draft.write_text(json.dumps(stored))
    return rates


def rates_path(backend: Backend) -> Path:
    folder = cache.folder() / "rates"
    kind = backend.id.partition(":")[0]
    return folder / f"{kind}-{hashlib.sha256(backend.name.encode()).hexdigest()[:16]}.json"


def read_rates(path: Path) -> Rates | None:
    """None for a file that is missing, damaged or of another version."""
    try:
        stored = json.loads(path.read_text())
        if stored["version"] == VERSION and all(0 < rate < math.inf for rate in stored["rates"].values()):
            return Rates(**stored["rates"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return None


def measure(device: str) -> Rates:
    """Takes a few seconds and up to 200 MiB, on a worker of its own."""
    with contextlib.closing(open_backend(device)) as backend, torch.no_grad():
        latency = seconds_of(backend, _chain(64, 1), wakes=False)
        launch = max(seconds_of(backend, _chain(64, 64), wakes=False) - latency, latency / 10) / 63

        def rate(work: Callable[[Any], tuple[Split, int]], sizes: Sequence[Any]) -> float:
            for size in sizes:
                split, amount = work(size)
                if not all(map(backend.supports, split.ops)):
                    return 0.0
                if (seconds := seconds_of(backend, split, wakes=False)) > 0.004:
                    break
            if backend.lowers_clock:
                seconds = seconds_of(backend, split)
            return amount / max(seconds - latency, seconds / 4)

        sides = [128, 256, 512, 1024, 2048, 4096]
        flops = rate(lambda side: (product(side, torch.float32), 2 * side**3), sides)
        half_flops = rate(lambda side: (product(side, torch.float16), 2 * side**3), sides) or flops
        bandwidth = rate(_matvecs, [(4096, 1), (7168, 4)])  # Weights larger than caches, as in decoding.
        transfer = min(_transfer(backend), 1e12)
        link = transfer if backend.id == "cpu" else _link(backend)
        return Rates(flops, half_flops, bandwidth, transfer, launch, latency, link)


def quantized_bandwidth(device: str) -> float:
    """The bytes of Q4_K weights that decoding reads in a second, or 0 if the device leaves it to the CPU."""
    with contextlib.closing(open_backend(device)) as backend, torch.no_grad():
        for count in (1, 6):  # Six are more than a GPU's caches hold, and one is enough of a slow device.
            split = decoding(8192, count, count)
            if not all(map(backend.supports, split.ops)):
                return 0.0
            if (seconds := seconds_of(backend, split)) > 0.02:
                break
        return sum(weight.nbytes for weight in split.inputs[1:]) / seconds


def decoding(side: int, layers: int, weights: int) -> Split:
    """One row through square layers of Q4_K, which take turns among so many weights."""
    blocks = [Value("w", (side, FORMATS["Q4_K"].row_bytes(side)), torch.uint8) for _ in range(weights)]
    rows = [Value("x", (1, side), torch.float32) for _ in range(layers + 1)]
    ops = (
        Op(QUANTIZED_LINEAR, (rows[i], blocks[i % weights], None, "Q4_K", False), {}, (rows[i + 1],))
        for i in range(layers)
    )
    return Split(tuple(ops), (rows[0], *blocks), (rows[-1],))


def _chain(width: int, length: int) -> Split:
    """Softmaxes, since no backend fuses them."""
    values = [Value("x", (1, width), torch.float32) for _ in range(length + 1)]
    ops = (Op(aten._softmax.default, (values[i], -1, False), {}, (values[i + 1],)) for i in range(length))
    return Split(tuple(ops), (values[0],), (values[-1],))


def product(side: int, dtype: torch.dtype) -> Split:
    x, weight, y = (Value(name, (side, side), dtype) for name in "xwy")
    return Split((Op(aten.linear.default, (x, weight), {}, (y,)),), (x, weight), (y,))


def _matvecs(size: tuple[int, int]) -> tuple[Split, int]:
    side, count = size
    weight = Value("w", (side, side), torch.float32)
    rows = [Value("x", (1, side), torch.float32) for _ in range(count + 1)]
    ops = (Op(aten.linear.default, (rows[i], weight), {}, (rows[i + 1],)) for i in range(count))
    return Split(tuple(ops), (rows[0], weight), (rows[-1],)), count * weight.nbytes


def _region(backend: Backend, nbytes: int) -> Region:
    return Region(backend.allocate(max(nbytes, 1)), 0, nbytes)


def seconds_of(backend: Backend, split: Split, wakes: bool = True) -> float:
    """With `wakes`, at the device's full clock."""
    lowering = backend.lower(split)
    regions = {value: _region(backend, backend.size_of(value)) for value in (*split.inputs, *split.outputs)}
    scratch = [_region(backend, temporary.nbytes) for temporary in lowering.temporaries]
    for value in split.inputs:
        backend.upload(
            regions[value], torch.ones(value.shape, dtype=value.dtype, device=backend.torch_device)
        )
    replay = backend.bind(lowering, regions, scratch)
    seconds = _fastest(backend, replay)
    if wakes and backend.lowers_clock:
        seconds = min(seconds, _awake(backend, replay, seconds))
    replay.close()
    for region in (*regions.values(), *scratch):
        backend.free(region.block)
    return seconds


def _transfer(backend: Backend) -> float:
    value = Value("x", (1 << 20,), torch.float32)
    region, tensor = _region(backend, backend.size_of(value)), torch.ones(value.shape, device="cpu")

    def there_and_back() -> None:
        backend.upload(region, tensor)
        backend.download(region, value)().cpu()

    return 2 * value.nbytes / _fastest(backend, there_and_back)


def _link(backend: Backend, nbytes: int = 32 << 20) -> float:
    copy = Copy(Region(backend.allocate_mapped(nbytes), 0, nbytes), _region(backend, nbytes))
    return nbytes / _fastest(backend, lambda: backend.alongside(InTurn(()), [copy], ())())


def _awake(backend: Backend, run: Callable[[], None], seconds: float) -> float:
    end = time.perf_counter() + _WAKING
    while time.perf_counter() < end:
        for _ in range(math.ceil(_QUEUED / seconds)):
            run()
        backend.synchronize()
    return _fastest(backend, run)


def _fastest(backend: Backend, run: Callable[[], None]) -> float:
    """The first run may compile. Short ones are tried more often, so that some find the machine quiet."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < 30 and sum(times[1:]) < 0.1):
        backend.synchronize()
        start = time.perf_counter()
        run()
        backend.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
