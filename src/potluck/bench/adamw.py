"""Check AdamW4bit against its reference, and time it beside a plain copy and other optimizers."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from potluck.errors import Error
from potluck.optim.adamw import AdamW4bit
from potluck.optim.agreement import Agreement, checked_step, pin_kernel
from potluck.optim.kernels import cpu
from potluck.optim.kernels.choice import cpu_kernel, kernel_for

_BLOCK_SIZES = (768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768)
GPT2_SIZES = (50257 * 768, 1024 * 768, *_BLOCK_SIZES * 12, 768, 768)

_PEERS = {
    "torchao 4-bit": ("torchao.optim", "AdamW4bit"),
    "bitsandbytes 8-bit": ("bitsandbytes.optim", "AdamW8bit"),
    "FlashOptim": ("flashoptim", "FlashAdamW"),
}
_IN_A_ROW = 10


@dataclass(frozen=True)
class Timing:
    name: str
    first_step: float  # seconds, with whatever it had to compile
    step: float  # the median, for one of several steps in a row, as in a training loop
    lone_step: float  # the median from an idle device to an idle device, so the host's part is not hidden
    state_bytes: float  # a parameter


@dataclass(frozen=True)
class Report:
    device: str
    kernel: str
    agreement: Agreement
    kernel_seconds: float  # the mean
    bandwidth: float  # bytes a second, read and written
    copy_bandwidth: float
    timings: list[Timing]  # ours first
    left_out: list[str]  # peers that could not run, and why


def run(
    sizes: Sequence[int],
    steps: int,
    device: torch.device,
    dtype: torch.dtype,
    codes: str,
    *,
    compare: bool = False,
    instructions: str | None = None,
) -> Report:
    generator = torch.Generator(device).manual_seed(0)
    params = [torch.randn(size, generator=generator, device=device, dtype=dtype) for size in sizes]

    def new_gradients() -> None:
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator, device=device, dtype=dtype)

    new_gradients()
    ours = AdamW4bit(params, codes=codes)
    if instructions is not None:
        if device.type != "cpu" or instructions not in cpu.instruction_sets():
            raise Error(f"--instructions takes one of {', '.join(cpu.instruction_sets())}, on the CPU only.")
        pin_kernel(ours, cpu_kernel(instructions))
    optimizers: dict[str, torch.optim.Optimizer] = {f"potluck ({codes})": ours}
    first_steps = [_wall(ours.step, device)]
    kernel = cpu_kernel(instructions) if instructions else kernel_for(params[0], params[0])

    # That step left state behind. Start again, so that the checks include a step from none.
    ours.state.clear()
    agreement = Agreement()
    for _ in range(steps):
        new_gradients()
        agreement += checked_step(ours)

    left_out = []
    for name, build in _peers() if compare else ():
        try:
            peer = build([_twin(param) for param in params])
            first_steps.append(_wall(peer.step, device))
            optimizers[name] = peer
        except Exception as error:  # A peer may lack this device or dtype, and says so in its own way.
            left_out.append(f"{name}: {type(error).__name__}: {str(error).partition(chr(10))[0]}")

    moved = 3 * sum(param.nbytes for param in params) + 2 * _state_bytes(ours)
    source = torch.rand(max(1, moved // 8), generator=generator, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    warm_until = time.perf_counter() + (1 if device.type == "cuda" else 0)  # A GPU's clock starts low.
    while _wall(copy, device) and time.perf_counter() < warm_until:
        pass

    kernel_times, copy_times = [], []
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in optimizers}
    for _ in range(steps):
        kernel_times.append(device_seconds(ours.step, device))
        copy_times.append(device_seconds(copy, device))
        for name, optimizer in optimizers.items():
            lone = _wall(optimizer.step, device)
            rounds[name].append(
                (_wall(optimizer.step, device, _IN_A_ROW) if device.type == "cuda" else lone, lone)
            )
    timings = [
        Timing(
            name,
            first_step,
            statistics.median(in_a_row for in_a_row, _ in rounds[name]),
            statistics.median(lone for _, lone in rounds[name]),
            _state_bytes(optimizer) / sum(sizes),
        )
        for (name, optimizer), first_step in zip(optimizers.items(), first_steps, strict=True)
    ]
    seconds = statistics.fmean(kernel_times)
    copy_bandwidth = 2 * source.nbytes / statistics.fmean(copy_times)
    return Report(
        str(device), kernel.name, agreement, seconds, moved / seconds, copy_bandwidth, timings, left_out
    )


def _peers() -> Iterator[tuple[str, Callable[[list[Tensor]], torch.optim.Optimizer]]]:
    def build(module: str, name: str, params: list[Tensor]) -> torch.optim.Optimizer:
        # FlashOptim refuses its default, extra bits for 16-bit weights, beside fp32 ones.
        plain = module == "flashoptim" and params[0].dtype == torch.float32
        options = {"master_weight_bits": None} if plain else {}
        return getattr(import_module(module), name)(params, lr=1e-3, **options)

    yield "torch fused AdamW", partial(torch.optim.AdamW, fused=True)
    for name, (module, class_name) in _PEERS.items():
        if find_spec(module.partition(".")[0]):
            yield name, partial(build, module, class_name)


def _twin(param: Tensor) -> Tensor:
    twin = torch.nn.Parameter(param.clone())
    twin.grad = param.grad
    return twin


def _state_bytes(optimizer: torch.optim.Optimizer) -> int:
    def size(value: Any) -> int:
        if hasattr(value, "__tensor_flatten__"):  # A tensor subclass's own size is only nominal.
            return sum(size(getattr(value, name)) for name in value.__tensor_flatten__()[0])
        if isinstance(value, Tensor):
            return value.nbytes
        return sum(
            part.nbytes for part in getattr(value, "__dict__", {}).values() if isinstance(part, Tensor)
        )

    return sum(size(value) for state in optimizer.state.values() for value in state.values())


def _wall(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    return wall_seconds(work, wait, repeats)


def wall_seconds(work: Callable[[], object], wait: Callable[[], object], repeats: int) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def device_seconds(work: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        return _wall(work, device)
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(10_000_000)  # Keeps the GPU busy until the host has queued the work.
        start.record()
        work()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1000
