"""`potluck bench generate` and `potluck bench graph`."""

from dataclasses import replace
from typing import Annotated

import typer

from potluck.cli.bench_report import choose, report
from potluck.cli.output import JsonFlag, say


def register(app: typer.Typer) -> None:
    app.command()(generate)
    app.command()(graph)


def generate(
    device: Annotated[
        str, typer.Option(help='"cpu", "cuda:N", "vulkan:N", or "auto" for the best.')
    ] = "auto",
    model: Annotated[str, typer.Option(help="A Llama with random weights: 135m, 1b, 8b or tiny.")] = "135m",
    tokens: Annotated[int, typer.Option(min=2, max=1024, help="Tokens to decode in a round.")] = 128,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds to time; the median counts.")] = 3,
    json: JsonFlag = False,
) -> None:
    """Time decoding beside transformers, on one device and as two shards on it.

    \b
    Examples:
      potluck bench generate --device cpu --tokens 32
      potluck bench generate --device cuda:0 --model 1b
    """
    from potluck.bench.generate import rows
    from potluck.bench.harness.models import LLAMAS
    from potluck.devices.listing import resolve_devices

    (model,) = choose("--model", [model.lower()], LLAMAS)
    report(rows(model, resolve_devices(device, vulkan=True)[0], tokens, rounds), json)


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
