"""Check the AdamW shader against the reference, and time it beside a plain copy and the Triton kernel."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from potluck.backends.interface import Replay, Split
from potluck.backends.regions import allocate_regions
from potluck.backends.vulkan.handwritten import VulkanBackend
from potluck.bench.adamw import Report, Timing, device_seconds, wall_seconds
from potluck.ir.ops import Op, Value, aten
from potluck.optim.adamw import AdamW4bit
from potluck.optim.agreement import Agreement, checked_step
from potluck.optim.kernels.choice import kernel_for
from potluck.optim.kernels.vulkan_twin import VulkanTwin

_Call = Callable[[], object]
_IN_A_ROW = 20
_LONGEST_COPY = 1 << 27  # Elements: more than any cache holds, and little enough for one allocation.


def run(
    sizes: Sequence[int],
    steps: int,
    device: str,
    dtype: torch.dtype,
    codes: str,
    *,
    compare: bool = False,
) -> Report:
    """The reference runs on cuda:0 where there is one, and so does the kernel that `compare` times."""
    home = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    generator = torch.Generator(home).manual_seed(0)
    params = [torch.randn(size, generator=generator, device=home, dtype=dtype) for size in sizes]
    optimizer = AdamW4bit(params, codes=codes)

    def new_gradients() -> None:
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator, device=home, dtype=dtype)

    with contextlib.closing(VulkanBackend(int(device.partition(":")[2]))) as backend:
        twin = VulkanTwin(optimizer, backend)
        new_gradients()
        twin.upload()
        sides: dict[str, tuple[_Call, _Call]] = {f"potluck ({codes})": (twin.step, backend.synchronize)}
        if compare:
            peer = AdamW4bit(params, codes=codes)
            wait = partial(torch.cuda.synchronize, home) if home.type == "cuda" else lambda: None
            sides[f"potluck on {home}: {kernel_for(params[0], params[0]).name}"] = (peer.step, wait)
        first_steps = [wall_seconds(*side, 1) for side in sides.values()]

        agreement = Agreement()
        for _ in range(steps):
            new_gradients()
            agreement += checked_step(optimizer)

        state_bytes = twin.shader.state_bytes()
        moved = 3 * sum(param.nbytes for param in params) + 2 * state_bytes
        length = min(-(-moved // 32) * 4, _LONGEST_COPY)
        copy = _copy(backend, length)
        rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
        copies, kernels = [], []
        warm_until = time.perf_counter() + (not backend.limits.software)  # A GPU's clock starts low.
        while wall_seconds(copy, backend.synchronize, 1) and time.perf_counter() < warm_until:
            pass
        for _ in range(steps):
            copies.append(wall_seconds(copy, backend.synchronize, _IN_A_ROW))
            kernels += [device_seconds(peer.step, home)] if compare and home.type == "cuda" else []
            for name, side in sides.items():
                rounds[name].append((wall_seconds(*side, _IN_A_ROW), wall_seconds(*side, 1)))
    timings = []
    for name, first in zip(sides, first_steps, strict=True):
        step, lone = map(statistics.median, zip(*rounds[name], strict=True))
        timings.append(Timing(name, first, step, lone, state_bytes / sum(sizes)))
    if kernels:  # Unlike the whole step's, this figure does not depend on how fast the host is.
        kernel_alone = statistics.median(kernels)
        timings.append(
            replace(timings[1], name="its kernel alone", step=kernel_alone, lone_step=kernel_alone)
        )
    # The device has no timer of its own here, so this includes the launch and the upload of coefficients.
    seconds = statistics.fmean(in_a_row for in_a_row, _ in rounds[timings[0].name])
    copy_bandwidth = 8 * length / statistics.fmean(copies)
    kernel = f"the shader on {backend.name}"
    return Report(device, kernel, agreement, seconds, moved / seconds, copy_bandwidth, timings, [])


def _copy(backend: VulkanBackend, length: int) -> Replay:
    source, target = (Value(name, (length,), torch.float32) for name in ("source", "target"))
    lowering = backend.lower(Split((Op(aten.clone.default, (source,), {}, (target,)),), (source,), (target,)))
    regions = allocate_regions(backend, [source.nbytes, target.nbytes])
    return backend.bind(lowering, {source: regions[0], target: regions[1]}, ())
