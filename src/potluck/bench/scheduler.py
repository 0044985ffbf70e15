"""The scheduler beside eager torch: a forward pass on one device, and the time that planning takes."""

import time

import torch

from potluck.bench.scheduler_models import random_model
from potluck.bench.scheduler_rows import Row, in_turn
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.place import Problem, place
from potluck.inference.api import schedule
from potluck.ir.builder import Builder
from potluck.ir.graph import Graph, Source, Weight
from potluck.ir.ops import Value, aten


def forward(name: str, device: str, rounds: int = 15) -> Row:
    """Batch 1 and 128 tokens: fp32 on the CPU, and elsewhere fp16 beside eager torch on CUDA."""
    on_cpu = device == "cpu"
    home = "cpu" if on_cpu else device if device.startswith("cuda") else "cuda:0"
    model = random_model(name, torch.float32 if on_cpu else torch.float16, home)
    ids = torch.randint(model.config.vocab_size, (1, 128), device=home)
    calls = 1 if on_cpu else 20

    def repeat(function: object) -> None:
        for _ in range(calls):
            function(ids, use_cache=False)  # type: ignore[operator]
            if not on_cpu:
                torch.cuda.synchronize(home)

    with schedule(model, devices=device) as program, torch.no_grad():
        ours, theirs = in_turn(lambda: repeat(program), lambda: repeat(model), rounds=rounds)
    if on_cpu:
        return Row(
            f"{name} forward on cpu",
            1e3 * ours,
            "eager torch",
            1e3 * theirs,
            "ms",
            1.03,
            lower_is_better=True,
        )
    return Row(f"{name} forward on {device}", calls / ours, "eager torch", calls / theirs, "calls/s", 3)


def planning(nodes: int = 2000) -> list[Row]:
    """Place, split and allocate over three devices, none of which holds half of the weights."""
    small, large = (min(_planning_seconds(count) for _ in range(2)) for count in (nodes, 10 * nodes))
    return [
        Row(f"planning {nodes:,} nodes", small, "the budget", 1.0, "s", 1, lower_is_better=True),
        Row(f"planning {10 * nodes:,} nodes", large, f"10 x {nodes:,} nodes", 10 * small, "s"),
    ]


def _planning_seconds(nodes: int) -> float:
    graph = _residual_network(nodes)
    machine = Machine(["cpu"] * 3, [int(0.4 * sum(value.nbytes for value in graph.weights))] * 3)
    start = time.perf_counter()
    place(Problem(graph, machine, {}, {}, parallel=True))
    return time.perf_counter() - start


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


def rows(device: str) -> list[Row]:
    """The forward rows for "cpu" or "cuda:N". The CPU's come with the planning rows."""
    return [forward("gpt2", device), forward("minilm", device), *(planning() if device == "cpu" else ())]
