"""`potluck bench finetune`."""

from collections.abc import Iterator
from dataclasses import replace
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
        typer.Option(
            help="speed, chats, start, quality, streaming, stages or cpu-stages. Repeatable.  "
            "[default: the first three]"
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="Ids with commas, measured in turn or as stages.")] = "vulkan:0",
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
      potluck bench finetune --case streaming --device vulkan:0,cuda:0 --model 8b
      potluck bench finetune --case stages --device cuda:0,vulkan:0 --model 8b --memory 4GiB
    """
    from potluck.bench.finetune import quality, speeds, stages, streaming
    from potluck.bench.harness.models import LLAMAS
    from potluck.devices.listing import resolve_devices

    cases = choose(
        "--case", case or speeds.CASES, (*speeds.CASES, "quality", "streaming", "stages", "cpu-stages")
    )
    models = choose("--model", model.split(","), LLAMAS)
    mentions = resolve_devices(device) if cases != ["cpu-stages"] else []
    devices = list(dict.fromkeys(mentions))
    if "stages" in cases and len(mentions) < 2:
        raise ValueError("--case stages needs a device for each stage, such as --device cuda:0,vulkan:0.")

    def rows() -> Iterator[Row]:
        for name in models:
            setup = speeds.Setup(name, devices, memory, batch_size, length, steps or 8, rival)
            if any(each in speeds.CASES for each in cases):
                yield from speeds.rows(cases, setup)
            if "streaming" in cases:
                yield from streaming.rows(name, devices, setup.steps)
            if "stages" in cases:
                yield from stages.adapter_rows(replace(setup, devices=mentions))
            if "cpu-stages" in cases:
                yield from stages.cpu_rows(name, length, setup.steps)
        for each in devices if "quality" in cases else ():
            yield from quality.rows(pretrained, each, steps or 40)

    report(rows(), json)
