"""`potluck bench train-vulkan`."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from potluck.cli.output import JsonFlag, print_json, print_table


def register(app: typer.Typer) -> None:
    app.command()(train_vulkan)


def train_vulkan(
    case: Annotated[
        list[str] | None, typer.Option(help="fp32, mixed, small or curve. Repeatable. All by default.")
    ] = None,
    device: Annotated[str, typer.Option(help="The Vulkan device.")] = "vulkan:0",
    peer: Annotated[
        str | None, typer.Option(help='Where eager torch runs: "cuda:0" if there is one, or else "cpu".')
    ] = None,
    model: Annotated[
        str, typer.Option(help="The language model's name or folder.")
    ] = "openai-community/gpt2",
    batch_size: Annotated[int, typer.Option(min=1, help="Its sequences in a step.")] = 8,
    length: Annotated[int, typer.Option(min=2, help="Tokens in each.")] = 512,
    rounds: Annotated[int, typer.Option(min=1, help="Timings of each side, in turns.")] = 5,
    steps: Annotated[int, typer.Option(min=1, help="Of the curve, and of each round of small.")] = 200,
    json: JsonFlag = False,
) -> None:
    """Time training on a Vulkan device beside eager torch, and compare their loss curves.

    \b
    Examples:
      potluck bench train-vulkan --case small --case curve
      potluck bench train-vulkan --case fp32 --model distilbert/distilgpt2 --length 256
    """
    import torch

    from potluck.bench.train_vulkan import CASES, Trial, run
    from potluck.devices.listing import resolve_devices

    if unknown := [name for name in case or () if name not in CASES]:
        raise ValueError(f"--case takes {', '.join(CASES)}, not {unknown[0]!r}.")
    device = resolve_devices(device)[0]
    peer = resolve_devices(peer or ("cuda:0" if torch.cuda.is_available() else "cpu"))[0]
    if not device.startswith("vulkan") or peer.startswith("vulkan"):
        raise ValueError(f'--device takes "vulkan:N" and --peer "cuda:N" or "cpu", not {device} and {peer}.')
    trial = Trial(device, peer, model, batch_size, length, rounds, steps)
    rows = []
    for name in case or CASES:
        print(f"Running {name}...", file=sys.stderr, flush=True)
        rows += list(run(name, trial))
    if json:
        print_json([{**asdict(row), "device": device, "peer": peer} for row in rows])
        return
    print_table(
        ["case", "unit", device, f"torch on {peer}", "result", "target"],
        [[r.case, r.unit, f"{r.ours:.4g}", f"{r.theirs:.4g}", r.result, r.target] for r in rows],
    )
