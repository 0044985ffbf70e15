"""`potluck bench finetune`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from potluck.bench.harness.rows import Row
from potluck.cli.bench_report import choose, report
from potluck.cli.output import JsonFlag


def register(app: typer.Typer) -> None:
    app.command()(finetune)


def finetune(
    case: Annotated[
        list[str] | None,
        typer.Option(help="speed, chats, start or quality. Repeatable.  [default: all but quality]"),
    ] = None,
    device: Annotated[str, typer.Option(help="Ids with commas, which are measured in turn.")] = "vulkan:0",
    model: Annotated[str, typer.Option(help="Llamas with commas: tiny, 135m, 1b or 8b.")] = "1b",
    memory: Annotated[
        str | None, typer.Option(help="The limit.  [default: 7GiB for 8b; what is free]")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Full rows in a step.")] = 2,
    length: Annotated[int, typer.Option(min=2, help="Tokens in each.")] = 2048,
    steps: Annotated[
        int | None, typer.Option(min=3, help="Of each job.  [default: 8; 40 for quality]")
    ] = None,
    rival: Annotated[bool, typer.Option(help="Run peft with bitsandbytes and Liger, on CUDA.")] = True,
    pretrained: Annotated[str, typer.Option(help="For quality.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    json: JsonFlag = False,
) -> None:
    """Measure LoRA on a Q4_K_M file: speed, memory, start-up and held-out loss, beside peft.

    \b
    Examples:
      potluck bench finetune --device vulkan:0,cuda:0 --model 1b,8b
      potluck bench finetune --case quality --device cpu
    """
    from potluck.bench.finetune import quality, speeds
    from potluck.bench.harness.models import LLAMAS
    from potluck.devices.listing import resolve_devices

    cases = choose("--case", case or speeds.CASES, (*speeds.CASES, "quality"))
    models, devices = (
        choose("--model", model.split(","), LLAMAS),
        list(dict.fromkeys(resolve_devices(device))),
    )

    def rows() -> Iterator[Row]:
        for name in models if cases != ["quality"] else ():
            yield from speeds.rows(
                cases, speeds.Setup(name, devices, memory, batch_size, length, steps or 8, rival)
            )
        for each in devices if "quality" in cases else ():
            yield from quality.rows(pretrained, each, steps or 40)

    report(rows(), json)
