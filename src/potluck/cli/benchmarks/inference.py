"""`potluck bench generate` and `potluck bench graph`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from potluck.bench.harness.rows import Row
from potluck.cli.bench_report import choose, report
from potluck.cli.output import JsonFlag, say


def register(app: typer.Typer) -> None:
    app.command()(generate)
    app.command()(graph)


def generate(
    device: Annotated[
        str, typer.Option(help='"cpu", "cuda:N" or "vulkan:N", several with commas, or "auto" for the best.')
    ] = "auto",
    model: Annotated[
        str, typer.Option(help="Llamas with random weights, with commas: 135m, 1b, 8b or tiny.")
    ] = "135m",
    rows: Annotated[
        str | None,
        typer.Option(help="Groups of rows, with commas.  [default: layouts on the CPU, and else the others]"),
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, max=1024, help="Tokens to decode in a round.")] = 128,
    depth: Annotated[
        int, typer.Option(min=16, max=65536, help="Tokens of the long prompt. The short one has an eighth.")
    ] = 4096,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds to time; the median counts.")] = 3,
    llama_bench: Annotated[
        Path | None, typer.Option(help="llama.cpp's llama-bench, built with Vulkan.  [default: on PATH]")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Time prompts and decoding at batch 1, beside llama.cpp and transformers.

    \b
    Groups of rows:
      rivals       prompts and decoding in fp16, beside llama.cpp on Vulkan, or else transformers' prompts
      sampling     sampled decoding beside greedy
      bf16         prompts and decoding beside fp16's
      no-matrices  as rivals, with Vulkan's cooperative matrices off on both sides
      quantized    one Q4_K_M file beside llama.cpp on any device; on Vulkan also memory, and no matrices
      layouts      decoding beside transformers, as two shards, and a plan's memory beside the real

    For llama.cpp, each model is written to a temporary file, of 15 GiB for the 8b. For the CPU,
    build llama.cpp on this machine: conda-forge's uses no AVX, and is many times slower.

    \b
    Examples:
      potluck bench generate --device cpu --tokens 32
      potluck bench generate --device vulkan:0,cuda:0 --model 1b,8b
      potluck bench generate --device vulkan:0 --model 1b --rows rivals,sampling
      potluck bench generate --device cpu --model 1b --rows quantized --depth 512
    """
    from potluck.bench.generation import layouts, speeds
    from potluck.bench.harness.models import LLAMAS
    from potluck.devices.listing import resolve_devices

    models = choose("--model", model.lower().split(","), LLAMAS)
    devices = list(dict.fromkeys(resolve_devices(device, vulkan=True)))[: None if "," in device else 1]
    usual = ["layouts"] if devices == ["cpu"] else speeds.GROUPS
    groups = choose("--rows", rows.split(",") if rows else usual, [*speeds.GROUPS, "layouts"])

    def measured() -> Iterator[Row]:
        if groups != ["layouts"]:
            yield from speeds.Benchmark(groups, depth, tokens, rounds, llama_bench).rows(models, devices)
        for name, each in itertools.product(models, devices) if "layouts" in groups else ():
            yield from layouts.rows(name, each, tokens, rounds)

    report(measured(), json)


def graph(
    devices: Annotated[
        str | None, typer.Option(help='Such as "vulkan:0,cpu". By default, every one.')
    ] = None,
    small: Annotated[bool, typer.Option("--small", help="Small sizes and no models: a quick check.")] = False,
    json: JsonFlag = False,
) -> None:
    """Time the scheduler and the Vulkan backend beside eager torch.

    \b
    Examples:
      potluck bench graph
      potluck bench graph --devices vulkan:0 --small --json
    """
    from potluck.bench.graph import rows
    from potluck.devices.listing import list_devices, resolve_devices

    present = {device.id: device for device in list_devices()}
    chosen = [present[name] for name in dict.fromkeys(resolve_devices(devices) if devices else present)]
    for device in () if json else chosen:
        say(f"{device.id}: {device.name}, {device.driver}")
    report((replace(row, device=device.id) for device in chosen for row in rows(device, small)), json)
