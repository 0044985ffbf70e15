"""`potluck bench peers`"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from potluck.cli.output import JsonFlag, print_json, print_table

_CASES = ("accuracy", "faults", "step", "link", "kill", "scale")


def register(app: typer.Typer) -> None:
    app.command()(peers)


def peers(
    cases: Annotated[str, typer.Option(metavar="NAMES", help="Which to run, with commas.")] = ",".join(
        _CASES
    ),
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each accuracy case.")] = 3,
    steps: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="Steps to time.")] = 200,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Turns of each link at those steps.")] = 1,
    nvflare: Annotated[
        Path | None,
        typer.Option(metavar="PYTHON", help="A Python that has nvflare and torch, to compare with."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure peers' accuracy, traffic, speed and recovery on this machine. It takes a few minutes.

    \b
    Examples:
      potluck bench peers
      potluck bench peers --cases step --nvflare ~/nvflare-env/bin/python
    """
    chosen = [case.strip() for case in cases.split(",")]
    if unknown := [case for case in chosen if case not in _CASES]:
        raise ValueError(f"--cases takes {', '.join(_CASES)}, not {unknown[0]!r}.")
    if nvflare and not nvflare.expanduser().is_file():
        raise ValueError(f"--nvflare takes the path of a Python, and there is no file {nvflare}.")
    from potluck.bench import peers as bench

    measures = {
        "accuracy": bench.accuracy(seeds),
        "faults": bench.fault_cost(seeds),
        "step": bench.step_time(steps, nvflare and nvflare.expanduser().absolute(), rounds),
        "link": bench.link_speed(),
        "kill": bench.recovery(),
        "scale": bench.scale(),
    }
    rows = []
    for case in dict.fromkeys(chosen):
        print(f"Measuring: {case}", file=sys.stderr, flush=True)
        rows += list(measures[case])
    if as_json:
        print_json([asdict(row) for row in rows])
        return
    verdicts = {True: "met", False: "MISSED", None: ""}
    print_table(
        ["case", "measured", "", "target", ""],
        ([row.case, _shown(row.value, row.unit), row.detail, row.target, verdicts[row.met]] for row in rows),
    )


def _shown(value: float, unit: str) -> str:
    return f"{value:,.{4 if not unit else 0 if value >= 200 else 2}f} {unit}"
