"""Run small computations on one device, then on two. It prefers Vulkan devices, and takes what exists."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import potluck


class Apply(nn.Module):
    """A function as a submodule, so that `placement` can name it."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.function(a, b)


class DifferenceOfSquares(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.sum, self.difference = Apply(torch.add), Apply(torch.sub)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.sum(a, b) * self.difference(a, b)


def show(title: str, program: Any, expected: Tensor, *inputs: Tensor, flops: int = 0) -> None:
    with program:
        plan = program.reserve(*inputs)
        program(*inputs)  # The first call may compile kernels.
        start = time.perf_counter()
        result = program(*inputs)
        seconds = time.perf_counter() - start
    used = [plan.devices[device] for device in sorted({split.device for split in plan.splits})]
    print(f"\n{title}")
    print(f"  backends: {', '.join(plan.devices)} (at work: {', '.join(used)})")
    print(f"  splits: {len(plan.splits)}, copies: {len(plan.copies)}")
    print(f"  time: {1000 * seconds:.2f} ms" + (f", {flops / seconds / 1e9:.1f} GFLOPS" if flops else ""))
    print(f"  largest error: {(result - expected).abs().max().item():.2e}")


def main() -> None:
    devices = potluck.list_devices()
    for device in devices:
        print(f"{device.id}: {device.name}, {device.memory_total / 2**30:.1f} GiB")
    vulkan = [device for device in devices if device.kind == "vulkan"]
    gpus = [device for device in vulkan if device.type != "software"]
    ids = [device.id for device in gpus or vulkan[:1] + [d for d in devices if d.kind != "vulkan"]]
    two = (ids * 2)[:2]  # A device that is named twice makes two workers.
    torch.manual_seed(0)

    a, b = torch.randn(2, 10_000)
    show("a + b, 10,000 elements", potluck.schedule(torch.add, devices=two[:1]), a + b, a, b)

    a, b = torch.randn(2, 1_000_000)
    model, title = DifferenceOfSquares(), "(a + b) * (a - b), 1,000,000 elements"
    show(title, potluck.schedule(model, devices=two), model(a, b), a, b)
    pinned = potluck.schedule(model, devices=two, placement={"sum": 0, "difference": 1})
    show(f"{title}, pinned to both", pinned, model(a, b), a, b)

    a, b = torch.randn(2, 2048, 2048)
    product, title, flops = a @ b, "matmul, 2048 x 2048 x 2048", 2 * 2048**3
    show(title, potluck.schedule(torch.matmul, devices=two), product, a, b, flops=flops)
    # As a weight, b is divided by columns, and each device makes its part of the product.
    divided = potluck.shard(lambda a: a @ b, replicas=[two])
    show(f"{title}, divided", divided, product, a, flops=flops)


if __name__ == "__main__":
    main()
