"""`potluck bench wrap`."""

from typing import Annotated

import typer

from potluck.cli.bench_report import choose, report
from potluck.cli.output import JsonFlag


def register(app: typer.Typer) -> None:
    app.command()(wrap)


def wrap(
    case: Annotated[
        list[str] | None, typer.Option(help="loop, trainer, images or loading. Repeatable. All by default.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where the wrapped model runs.")] = "vulkan:0",
    rival: Annotated[
        str | None, typer.Option(help="Where eager torch runs.  [default: cuda:0, or cpu]")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time.")] = 10,
    tiny: Annotated[bool, typer.Option("--tiny", help="Tiny models, only to see that it runs.")] = False,
    json: JsonFlag = False,
) -> None:
    """Time a loop of one's own around potluck.wrap, beside potluck's loop and eager torch.

    \b
    Examples:
      potluck bench wrap --case loop
      potluck bench wrap --case images --rival cuda:0
    """
    from potluck.bench.harness.timing import best_torch_device
    from potluck.bench.training.own_loop import CASES, Trial, rows
    from potluck.devices.listing import resolve_devices

    cases = choose("--case", case, CASES)
    device, rival = resolve_devices(device)[0], resolve_devices(rival or best_torch_device())[0]
    if rival.startswith("vulkan"):
        raise ValueError(f'--rival takes "cuda:N" or "cpu", not {rival}.')
    found = (row for name in cases for row in rows(name, Trial(device, rival, steps, tiny)))
    report(found, json, lambda row: {"device": device})
