"""Check AdamW4bit against its reference, and time it beside a plain copy and other optimizers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from potluck import torch_private
from potluck.backends.registry import open_backend
from potluck.bench.harness.timing import Call, Timer, best_torch_device, take_turns, timer, waiter, warm_up
from potluck.bench.kernels import bound
from potluck.ir.ops import Op, Value, aten
from potluck.optim.adamw import AdamW4bit
from potluck.optim.agreement import Agreement, checked_step, pin_kernel
from potluck.optim.kernels import cpu
from potluck.optim.kernels.choice import cpu_kernel, kernel_for
from potluck.optim.kernels.vulkan_twin import VulkanTwin

_BLOCK_SIZES = (768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768)
GPT2_SIZES = (50257 * 768, 1024 * 768, *_BLOCK_SIZES * 12, 768, 768)

_RIVALS = {
    "torchao 4-bit": ("torchao.optim", "AdamW4bit"),
    "bitsandbytes 8-bit": ("bitsandbytes.optim", "AdamW8bit"),
    "FlashOptim": ("flashoptim", "FlashAdamW"),
}
_LONGEST_COPY = 1 << 27  # Elements: more than any cache holds, and little enough for one Vulkan allocation.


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
    left_out: list[str]  # rivals that could not run, and why


@dataclass(frozen=True)
class _Side:
    """An optimizer that has taken its first step."""

    name: str
    first_step: float
    state_bytes: int
    step: Timer
    lone_step: Timer


@dataclass(frozen=True)
class _Kernel:
    """Ours on one kind of device, with a plain copy of `copied` bytes there."""

    name: str
    side: _Side
    alone: Timer
    copy: Timer
    copied: int


def run(
    sizes: Sequence[int],
    steps: int,
    device: str,
    dtype: torch.dtype,
    codes: str,
    compare: bool,
    instructions: str | None,
) -> Report:
    """For a Vulkan device, the reference and the rival, which is potluck's other kernel, run in torch."""
    if instructions and (device != "cpu" or instructions not in cpu.instruction_sets()):
        raise ValueError(
            f"--instructions picks a CPU kernel, so it takes {', '.join(cpu.instruction_sets())} "
            f"with --device cpu, not {instructions} with {device}."
        )
    vulkan = device.startswith("vulkan")
    home, in_a_row = (best_torch_device(), 20) if vulkan else (device, 1 if device == "cpu" else 10)
    random = partial(torch.randn, generator=torch.Generator(home).manual_seed(0), device=home, dtype=dtype)
    params = [random(size) for size in sizes]
    ours = AdamW4bit(params, codes=codes)
    in_torch = cpu_kernel(instructions) if instructions else kernel_for(params[0], params[0])
    if instructions:
        pin_kernel(ours, in_torch)

    def new_gradients() -> None:
        for param in params:
            param.grad = random(param.shape)

    new_gradients()
    opened = _shader(ours, device, in_a_row) if vulkan else _torch_kernel(ours, in_torch.name, home, in_a_row)
    with opened as kernel:
        ours.state.clear()  # So that the checks include a step from no state.
        agreement, sides, left_out = Agreement(), [kernel.side], []
        for _ in range(steps):
            new_gradients()
            agreement += checked_step(ours)

        other_kernel = {f"potluck on {home}: {in_torch.name}": partial(AdamW4bit, codes=codes)}
        for name, build in (other_kernel if vulkan else _rivals()).items() if compare else ():
            try:
                rival = build([_twin(param) for param in params])
                sides.append(_side(name, rival, home, in_a_row))
            except Exception as error:  # A rival may lack this device or dtype, and says so in its own way.
                left_out.append(f"{name}: {type(error).__name__}: {str(error).partition(chr(10))[0]}")
        if vulkan and len(sides) > 1 and home != "cpu":  # A figure that does not depend on the host's speed.
            alone = _device_timer(rival.step, home)
            sides.append(replace(sides[1], name="its kernel alone", step=alone, lone_step=alone))

        warm_up(kernel.copy, 0 if device == "cpu" else 1)
        timers = [kernel.alone, kernel.copy, *(t for side in sides for t in (side.step, side.lone_step))]
        seconds, copies, *rounds = take_turns(*timers, rounds=steps)
    timings = [
        Timing(side.name, side.first_step, median(step), median(lone), side.state_bytes / sum(sizes))
        for side, step, lone in zip(sides, rounds[::2], rounds[1::2], strict=True)
    ]
    mean = fmean(seconds)
    bandwidths = _moved(ours, kernel.side) / mean, 2 * kernel.copied / fmean(copies)
    return Report(device, kernel.name, agreement, mean, *bandwidths, timings, left_out)


@contextmanager
def _torch_kernel(ours: AdamW4bit, name: str, device: str, in_a_row: int) -> Iterator[_Kernel]:
    side = _side(f"potluck ({ours.defaults['codes']})", ours, device, in_a_row)
    source = torch.rand(max(1, _moved(ours, side) // 8), device=device)
    copy = _device_timer(partial(torch.empty_like(source).copy_, source), device)
    yield _Kernel(name, side, _device_timer(ours.step, device), copy, source.nbytes)


@contextmanager
def _shader(ours: AdamW4bit, device: str, in_a_row: int) -> Iterator[_Kernel]:
    """Vulkan has no timer of its own here, so the kernel's time includes its launch."""
    backend: Any = open_backend(device)
    with closing(backend):
        twin = VulkanTwin(ours, backend)
        twin.upload()
        step, lone = (timer(twin.step, backend.synchronize, calls) for calls in (in_a_row, 1))
        side = _Side(f"potluck ({ours.defaults['codes']})", lone(), twin.shader.state_bytes(), step, lone)
        length = min(-(-_moved(ours, side) // 32) * 4, _LONGEST_COPY)
        source, target = (Value(name, (length,), torch.float32) for name in ("source", "target"))
        with bound(backend, [Op(aten.clone.default, (source,), {}, (target,))], [source], [target]) as split:
            copy = timer(split.replay, backend.synchronize, in_a_row)
            yield _Kernel(f"the shader on {backend.name}", side, step, copy, source.nbytes)


def _side(name: str, optimizer: Optimizer, device: str, in_a_row: int) -> _Side:
    step, lone = (timer(optimizer.step, waiter(device), calls) for calls in (in_a_row, 1))
    return _Side(name, lone(), _state_bytes(optimizer), step, lone)


def _moved(optimizer: Optimizer, side: _Side) -> int:
    """A step reads the gradients, and reads and writes the parameters and the state."""
    return 3 * sum(param.nbytes for param in optimizer.param_groups[0]["params"]) + 2 * side.state_bytes


def _rivals() -> dict[str, Callable[[list[Tensor]], Optimizer]]:
    def build(module: str, name: str, params: list[Tensor]) -> Optimizer:
        # FlashOptim refuses its default, extra bits for 16-bit weights, beside fp32 ones.
        plain = module == "flashoptim" and params[0].dtype == torch.float32
        options = {"master_weight_bits": None} if plain else {}
        return getattr(import_module(module), name)(params, lr=1e-3, **options)

    installed = {
        name: partial(build, *at) for name, at in _RIVALS.items() if find_spec(at[0].partition(".")[0])
    }
    return {"torch fused AdamW": partial(torch.optim.AdamW, fused=True), **installed}


def _twin(param: Tensor) -> Tensor:
    twin = torch.nn.Parameter(param.clone())
    twin.grad = param.grad
    return twin


def _state_bytes(optimizer: Optimizer) -> int:
    def size(value: Any) -> int:
        if hasattr(value, "__tensor_flatten__"):  # A tensor subclass's own size is only nominal.
            return sum(size(getattr(value, name)) for name in value.__tensor_flatten__()[0])
        if isinstance(value, Tensor):
            return value.nbytes
        return sum(
            part.nbytes for part in getattr(value, "__dict__", {}).values() if isinstance(part, Tensor)
        )

    return sum(size(value) for state in optimizer.state.values() for value in state.values())


def _device_timer(work: Call, device: str) -> Timer:
    """The time on the device alone, without the host's time to launch it."""

    def measure() -> float:
        with torch.cuda.device(device):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch_private.keep_gpu_busy(10_000_000)  # Keeps the GPU busy until the host has queued the work.
            start.record()
            work()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) / 1000

    return timer(work) if device == "cpu" else measure
