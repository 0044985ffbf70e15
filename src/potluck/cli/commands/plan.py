"""`potluck plan`."""

from dataclasses import asdict
from typing import Annotated

import typer

from potluck.cli import layout_flags as flags
from potluck.cli.output import JsonFlag, print_json, say
from potluck.waiting import waiting_for


def register(app: typer.Typer) -> None:
    app.command()(plan)


def plan(
    model: flags.Model,
    devices: flags.Devices = None,
    replicas: flags.Replicas = None,
    shares: flags.Shares = None,
    memory: flags.Memory = None,
    dtype: flags.Dtype = "auto",
    quantize: flags.Quantize = None,
    base: flags.Base = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts at a time.")] = 1,
    context: Annotated[
        int | None, typer.Option(min=1, help="Tokens in a prompt and its answer. The model's, up to 2048.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Show what each device would hold to generate text, and how fast.

    No weights are fetched, unless the model is a GGUF file or an adapter, or is to be quantized.

    \b
    Examples:
      potluck plan --model openai-community/gpt2 --devices vulkan:0,cpu --memory 300MiB,none
      potluck plan --model out --replicas cuda:0+cuda:1 --batch-size 8 --context 512
    """
    with waiting_for("loading PyTorch"):
        from potluck.compiler.planning.schedule import DoesNotFit
        from potluck.inference.pretrained import Setup

    try:
        with waiting_for("planning"):
            found, context = Setup(model, devices, replicas, shares, memory, dtype, quantize, base).plan(
                batch_size, context
            )
    except DoesNotFit as error:
        if not json:
            say(f"The closest layout of {model}:\n\n{error.plan.table()}\n")
        raise
    single, seconds = found.best_single
    speed, single_speed = batch_size / found.seconds, batch_size / seconds
    faster = single_speed > 1.001 * speed
    if json:
        columns = ("devices", "weight_bytes", "cache_bytes", "peak_bytes", "limit_bytes", "notes")
        print_json(
            {"batch_size": batch_size, "context": context}
            | {name: getattr(found, name) for name in columns}
            | {name: list(map(asdict, getattr(found, name))) for name in ("copies", "fallbacks")}
            | {"splits": len(found.splits), "tokens_per_second": speed, "one_device_is_faster": faster}
            | {"best_single": {"device": single, "tokens_per_second": single_speed}}
        )
        return
    say(f"One decoding step of {model}, for a batch of {batch_size} and a context of {context}:\n\n{found}\n")
    say(f"Estimated speed: {speed:,.1f} tokens/s.")
    if faster:
        say(f"One device would be faster, if it has the memory: {single}, {single_speed:,.1f} tokens/s.")
    else:
        say("No single device would be faster.")
