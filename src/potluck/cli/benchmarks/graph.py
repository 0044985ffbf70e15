"""`potluck bench graph`."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from potluck.cli.output import JsonFlag, print_json, print_table, say


def register(app: typer.Typer) -> None:
    app.command()(graph)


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
    from potluck.bench import graph as benchmark
    from potluck.devices.listing import list_devices, resolve_devices

    present = {device.id: device for device in list_devices()}
    chosen = dict.fromkeys(resolve_devices(devices) if devices else present)
    results = []
    for device in chosen:
        for row in benchmark.device_rows(present[device], small):  # Minutes in all, so show each as it comes.
            print(f"{device}: {row.case}: ratio {row.ratio:.2f}", file=sys.stderr, flush=True)
            results.append((device, row))
    if json:
        print_json([{"device": device, **asdict(row), "ratio": row.ratio} for device, row in results])
        return
    for device in chosen:
        say(f"{device}: {present[device].name}, {present[device].driver}")
    print_table(
        ["device", "case", "potluck", "peer", "", "unit", "ratio", "target"],
        [
            [
                device,
                row.case,
                f"{row.ours:,.2f}",
                row.peer,
                f"{row.theirs:,.2f}",
                row.unit,
                f"{row.ratio:.2f}",
                row.goal,
            ]
            for device, row in results
        ],
    )
