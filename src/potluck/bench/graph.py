"""A forward pass beside eager torch, the time that planning takes, and a Vulkan device's kernels."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from potluck import Device, schedule
from potluck.bench import kernels
from potluck.bench.harness.models import random_model
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import medians, rival_device, timer, waiter, warm_up
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.place import Problem, place
from potluck.ir.builder import Builder
from potluck.ir.graph import Graph, Source, Weight
from potluck.ir.ops import Value, aten


def rows(device: Device, small: bool) -> Iterator[Row]:
    """A software driver always gets small sizes. Models are left out without the `text` extra."""
    small = small or device.type == "software"
    if device.kind == "vulkan":
        yield from kernels.rows(device.id, kernels.SMALL if small else kernels.Sizes())
    if not small and find_spec("transformers"):
        yield from (forward(name, device.id) for name in ("gpt2", "minilm"))
    if device.kind == "cpu":
        yield from planning(200 if small else 2000)


def forward(name: str, device: str, rounds: int = 15) -> Row:
    """Batch 1 and 128 tokens: fp32 on the CPU, and fp16 elsewhere. Vulkan's inputs start on the host."""
    home, on_cpu = rival_device(device) or "cpu", device == "cpu"
    model = random_model(name, torch.float32 if on_cpu else torch.float16, home)
    ids, wait = torch.randint(model.config.vocab_size, (1, 128)), waiter(home)
    at_home, calls = ids.to(home), 1 if on_cpu else 10

    def call(function: Any, inputs: torch.Tensor) -> None:
        function(inputs, use_cache=False)
        wait()

    with schedule(model, devices=device) as program, torch.no_grad():
        ours = timer(partial(call, program, at_home if home == device else ids), calls=calls)
        theirs = timer(partial(call, model, at_home), calls=calls)
        ours()  # Compiles.
        warm_up(ours, 0 if home == "cpu" else 1)
        mine, eager = medians(ours, theirs, rounds=rounds)
    case = f"{name} forward on {device}"
    if on_cpu:
        return Row(case, "ms", 1e3 * mine, "eager torch", 1e3 * eager, 1.03, lower_is_better=True)
    if home == device:
        return Row(case, "calls/s", 1 / mine, "eager torch", 1 / eager, 3)
    case, target = f"{name} forward, 128 tokens, fp16", None if home == "cpu" else 2
    return Row(case, "calls/s", 1 / mine, f"torch on {home}", 1 / eager, target)


def planning(nodes: int = 2000) -> list[Row]:
    """Place, split and allocate over three devices, none of which holds half of the weights."""
    small, large = (min(_planning_seconds(count) for _ in range(2)) for count in (nodes, 10 * nodes))
    return [
        Row(f"planning {nodes:,} nodes", "s", small, "the budget", 1.0, 1, lower_is_better=True),
        Row(f"planning {10 * nodes:,} nodes", "s", large, f"10 x {nodes:,} nodes", 10 * small),
    ]


def _planning_seconds(nodes: int) -> float:
    graph = _residual_network(nodes)
    machine = Machine(["cpu"] * 3, [int(0.4 * sum(value.nbytes for value in graph.weights))] * 3)
    return timer(lambda: place(Problem(graph, machine, {}, {}, parallel=True)))()


def _residual_network(nodes: int) -> Graph:
    builder = Builder()
    x = first = Value("x", (8, 256), torch.float32)
    for layer in range(nodes // 4):
        weight = builder.weight(Weight(Source(f"w{layer}", torch.empty(0)), (256, 256), x.dtype))
        y = builder.one(aten.linear.default, (x, weight), x.shape, x.dtype)
        y = builder.one(
            aten.mul.Tensor, (builder.one(aten.tanh.default, (y,), x.shape, x.dtype), y), x.shape, x.dtype
        )
        x = builder.one(aten.add.Tensor, (x, y), x.shape, x.dtype)
    return builder.graph([first], [x])
