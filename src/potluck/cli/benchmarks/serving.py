"""`potluck bench serve`."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from potluck.bench.harness.rows import Row
from potluck.cli.bench_report import choose, report
from potluck.cli.output import JsonFlag
from potluck.errors import Error


def register(app: typer.Typer) -> None:
    app.command()(serve)


def serve(
    device: Annotated[
        str, typer.Option(help='"cpu", "cuda:N" or "vulkan:N", or "auto" for the best.')
    ] = "auto",
    model: Annotated[
        str, typer.Option(help="Llamas with random weights, with commas: 135m, 1b, 8b or tiny.")
    ] = "135m",
    rows: Annotated[
        str | None,
        typer.Option(
            help="Groups of rows, with commas.  [default: endurance on the CPU, and else the others]"
        ),
    ] = None,
    clients: Annotated[int, typer.Option(min=2, max=256, help="Clients at once.")] = 32,
    longest: Annotated[
        int,
        typer.Option(min=20, max=32768, help="Tokens of the longest prompt. The shortest has a twentieth."),
    ] = 2000,
    tokens: Annotated[int, typer.Option(min=2, max=4096, help="Tokens of a reply.")] = 200,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds to time, after one that warms up.")] = 3,
    requests: Annotated[int, typer.Option(min=10, help="Requests of the endurance rows.")] = 2000,
    llama_server: Annotated[
        Path | None, typer.Option(help="llama.cpp's llama-server, built with Vulkan.  [default: on PATH]")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Time potluck serve beside llama-server, on one Q4_K_M file, with sampled replies.

    \b
    Groups of rows:
      one        one client: the time to the first token, and tokens a second, also beside generate
      many       many clients: tokens a second, and the 99th percentile of the time to the first token
      chat       the first token of a chat's tenth turn, beside its first turn's
      endurance  a tiny model on the CPU, with requests cut off or malformed: wrong answers, and memory

    \b
    Examples:
      potluck bench serve --device vulkan:0 --model 1b,8b
      potluck bench serve --device cpu --rows endurance
    """
    if not (find_spec("aiohttp") and find_spec("psutil")):
        raise Error("This benchmark needs aiohttp and psutil. Run: pip install 'potluck[bench]'")
    from potluck.bench.harness.models import LLAMAS
    from potluck.bench.serving import endurance, speeds
    from potluck.devices.listing import resolve_devices

    models, best = (
        choose("--model", model.lower().split(","), LLAMAS),
        resolve_devices(device, vulkan=True)[0],
    )
    usual = ["endurance"] if best == "cpu" else speeds.GROUPS
    groups = choose("--rows", rows.split(",") if rows else usual, [*speeds.GROUPS, "endurance"])

    def measured() -> Iterator[Row]:
        for name in models if groups != ["endurance"] else ():
            yield from speeds.Benchmark(
                groups, name, best, clients, longest, tokens, rounds, llama_server
            ).rows()
        if "endurance" in groups:
            yield from endurance.rows(requests)

    report(measured(), json)
