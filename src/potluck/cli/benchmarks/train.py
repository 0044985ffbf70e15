"""`potluck bench train`."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from potluck.cli.output import JsonFlag, print_json, print_table


def register(app: typer.Typer) -> None:
    app.command()(train)


def train(
    case: Annotated[
        list[str] | None,
        typer.Option(help="one-small, one-lm, two-small, two-lm or unequal. Repeatable. All by default."),
    ] = None,
    devices: Annotated[str, typer.Option(help='Two workers of one kind, such as "cuda:0,cuda:1".')] = "2",
    model: Annotated[
        str, typer.Option(help="The language model's name or folder.")
    ] = "distilbert/distilgpt2",
    rounds: Annotated[int, typer.Option(min=1, help="Runs of each side, in turns.")] = 3,
    steps: Annotated[int | None, typer.Option(min=3, help="Steps in a run, if not the case's own.")] = None,
    json: JsonFlag = False,
) -> None:
    """Time potluck.train beside a plain loop, and beside DDP under torchrun.

    \b
    Examples:
      potluck bench train --case two-small --case unequal
      potluck bench train --devices cuda:0,cuda:1 --case two-lm --model gpt2
    """
    from potluck.bench.train import CASES, Row, run
    from potluck.training.parallel.choice import choose_devices

    cases = list(case or CASES)
    if unknown := [name for name in cases if name not in CASES]:
        raise ValueError(f"--case takes {', '.join(CASES)}, not {unknown[0]!r}.")
    chosen = choose_devices(devices, lambda _: None)
    chosen *= 2 if len(chosen) == 1 else 1
    if len(chosen) != 2 or chosen.count("cpu") == 1:
        raise ValueError(f"--devices takes two workers of one kind, as DDP needs, not {','.join(chosen)}.")
    rows: list[Row] = []
    for name in cases:
        print(f"Timing {name}...", file=sys.stderr, flush=True)
        for row in run(name, chosen, model, rounds, steps):
            print(f"  {row.case}: {row.ours:.4g} against {row.theirs:.4g} {row.unit}", file=sys.stderr)
            rows.append(row)
    if json:
        print_json([{**asdict(row), "ratio": row.ratio, "devices": chosen} for row in rows])
        return
    print_table(
        ["case", "unit", "potluck", "peer", "", "potluck / peer", "target"],
        [
            [
                r.case,
                r.unit,
                f"{r.ours:.4g}",
                f"{r.theirs:.4g}",
                r.peer,
                f"{r.ratio:.2f}",
                f"{r.target:.2f} or less",
            ]
            for r in rows
        ],
    )
