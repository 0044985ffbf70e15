"""`potluck bench startup`."""

from typing import Annotated

import typer

from potluck.cli.bench_report import choose, report
from potluck.cli.output import JsonFlag


def register(app: typer.Typer) -> None:
    app.command()(startup)


def startup(
    devices: Annotated[str, typer.Option(help='Each is measured alone, as in "vulkan:0,cuda:0".')] = "auto",
    case: Annotated[
        list[str] | None,
        typer.Option(help="first-token, first-step, new-step or new-call. Repeatable. All by default."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="135m, 1b, 8b or tiny.  [default: 1b; 135m at new lengths]")
    ] = None,
    lengths: Annotated[int, typer.Option(min=1, max=30, help="New lengths to time.")] = 5,
    rival: Annotated[bool, typer.Option(help="Also time eager transformers, where torch can.")] = True,
    json: JsonFlag = False,
) -> None:
    """Time the wait for a first token, for a first training step, and at a length not seen before.

    \b
    Examples:
      potluck bench startup --devices vulkan:0,cuda:0
      potluck bench startup --devices vulkan:0 --case first-token --model 8b
    """
    from potluck.bench.harness.models import LLAMAS
    from potluck.bench.startup import CASES, rows
    from potluck.devices.listing import resolve_devices

    cases, model = choose("--case", case, CASES), model and choose("--model", [model.lower()], LLAMAS)[0]
    chosen = resolve_devices(devices, vulkan=True)
    report((row for name in cases for row in rows(name, chosen, model, lengths, rival)), json)
