"""`potluck bench train`, `train-vulkan` and `peers`."""

from pathlib import Path
from typing import Annotated

import typer

from potluck.cli.bench_report import choose, report
from potluck.cli.output import JsonFlag

_MODEL_HELP = "The language model's name or folder; or random:gpt2 or random:distilgpt2, to download nothing."


def register(app: typer.Typer) -> None:
    for command in (train, train_vulkan, peers):
        app.command()(command)


def train(
    case: Annotated[
        list[str] | None,
        typer.Option(help="one-small, one-lm, two-small, two-lm or unequal. Repeatable. All by default."),
    ] = None,
    devices: Annotated[str, typer.Option(help='Two workers of one kind, such as "cuda:0,cuda:1".')] = "2",
    model: Annotated[str, typer.Option(help=_MODEL_HELP)] = "distilbert/distilgpt2",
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
    from potluck.bench.training.eager import CASES, rows
    from potluck.training.parallel.choice import choose_devices

    cases = choose("--case", case, CASES)
    chosen = choose_devices(devices, lambda _: None)
    chosen *= 2 if len(chosen) == 1 else 1
    if len(chosen) != 2 or chosen.count("cpu") == 1:
        raise ValueError(f"--devices takes two workers of one kind, as DDP needs, not {','.join(chosen)}.")
    found = (row for name in cases for row in rows(name, chosen, model, rounds, steps))
    report(found, json, lambda row: {"devices": chosen})


def train_vulkan(
    case: Annotated[
        list[str] | None,
        typer.Option(help="fp32, mixed, memory, small or curve. Repeatable. All by default."),
    ] = None,
    device: Annotated[str, typer.Option(help="The Vulkan device.")] = "vulkan:0",
    rival: Annotated[
        str | None, typer.Option("--rival", "--peer", help="Where torch runs.  [default: cuda:0, or cpu]")
    ] = None,
    model: Annotated[str, typer.Option(help=_MODEL_HELP)] = "openai-community/gpt2",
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
      potluck bench train-vulkan --case mixed --case memory --model random:1b --batch-size 2 --length 2048
    """
    from potluck.bench.harness.timing import best_torch_device
    from potluck.bench.training.vulkan import CASES, Trial, rows
    from potluck.devices.listing import resolve_devices

    cases = choose("--case", case, CASES)
    device, rival = resolve_devices(device)[0], resolve_devices(rival or best_torch_device())[0]
    if not device.startswith("vulkan") or rival.startswith("vulkan"):
        raise ValueError(f'--device takes "vulkan:N" and --rival "cuda:N" or "cpu", not {device}, {rival}.')
    trial = Trial(device, rival, model, batch_size, length, rounds, steps)
    found = (row for name in cases for row in rows(name, trial))
    report(found, json, lambda row: {"device": device, "result": row.detail})


def peers(
    cases: Annotated[
        str, typer.Option(metavar="NAMES", help="Which to run, with commas.")
    ] = "accuracy,faults,step,link,kill,scale",
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each accuracy case.")] = 3,
    steps: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="Steps to time.")] = 200,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Turns of each link at those steps.")] = 1,
    nvflare: Annotated[
        Path | None,
        typer.Option(metavar="PYTHON", help="A Python that has nvflare and torch, to compare with."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Measure peers' accuracy, traffic, speed and recovery on this machine. It takes a few minutes.

    \b
    Examples:
      potluck bench peers
      potluck bench peers --cases step --nvflare ~/nvflare-env/bin/python
    """
    if nvflare and not nvflare.expanduser().is_file():
        raise ValueError(f"--nvflare takes the path of a Python, and there is no file {nvflare}.")
    from potluck.bench.peers import simulated, sites

    measures = {  # Generators, which run only if they are chosen.
        "accuracy": simulated.accuracy(seeds),
        "faults": simulated.fault_cost(seeds),
        "step": sites.step_time(steps, nvflare and nvflare.expanduser().absolute(), rounds),
        "link": sites.link_speed(),
        "kill": sites.recovery(),
        "scale": simulated.scale(),
    }
    chosen = choose("--cases", [case.strip() for case in cases.split(",")], measures)
    found = (row for case in chosen for row in measures[case])
    report(found, json, lambda row: {"value": row.ours, "target": row.target or ""})
