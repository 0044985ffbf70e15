"""`potluck bench generate`."""

from dataclasses import asdict
from typing import Annotated

import typer

from potluck.cli.output import JsonFlag, print_json, print_table


def register(app: typer.Typer) -> None:
    app.command()(generate)


def generate(
    device: Annotated[
        str, typer.Option(help='"cpu", "cuda:N", "vulkan:N", or "auto" for the best.')
    ] = "auto",
    model: Annotated[str, typer.Option(help="A Llama with random weights: 135m, 1b or tiny.")] = "135m",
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
    if model.lower() not in ("135m", "1b", "tiny"):
        raise ValueError(f"--model takes 135m, 1b or tiny, not {model!r}.")

    from potluck.bench.generate import rows
    from potluck.devices.listing import resolve_devices

    found = list(rows(model.lower(), resolve_devices(device, vulkan=True)[0], tokens, rounds))
    if json:
        print_json([{**asdict(row), "ratio": row.ratio} for row in found])
    else:
        print_table(
            ["case", "potluck", "peer", "peer's", "unit", "ratio", "target"],
            [
                [r.case, f"{r.ours:,.1f}", r.peer, f"{r.theirs:,.1f}", r.unit, f"{r.ratio:.2f}", r.goal]
                for r in found
            ],
        )
