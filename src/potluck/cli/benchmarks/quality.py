"""`potluck bench quality`"""

import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from potluck.cli.job_flags import named_path
from potluck.cli.output import JsonFlag, print_json, print_table, say


def quality(
    data: Annotated[
        Path | None,
        typer.Option(metavar="PATH", parser=named_path, help="Text to train on.  [default: Python's manual]"),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_DIR", help="Fine-tune this, in place of a new model.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="ID", help="cpu or cuda:N.")] = "auto",
    lr: Annotated[
        str | None,
        typer.Option(metavar="RATES", help="Peak rates.  [default: 5e-4,1e-3,2e-3; 1e-4 with --model]"),
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="[default: 2; 1 with --model]")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="[default: 1200; 80 with --model]")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="[default: 16; 4 with --model]")] = None,
    seq_len: Annotated[int | None, typer.Option(min=1, help="[default: 128; 64 with --model]")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare held-out loss under fp32 AdamW and AdamW4bit's two formats.

    All three start from the same weights and see the same batches. Without --model, a word-level
    transformer of 10.9M parameters is trained from scratch, which takes a GPU. The exit status is 1 if the
    default format, "log", is more than 0.02 from fp32 AdamW at any rate.

    \b
    Examples:
      potluck bench quality --data speeches.txt
      potluck bench quality --model distilbert/distilgpt2 --device cpu
    """
    rates = _rates(lr or ("1e-4" if model else "5e-4,1e-3,2e-3"))

    from potluck.bench import quality as bench
    from potluck.bench.quality_data import model_samples, word_samples
    from potluck.devices.listing import list_devices, resolve_devices

    chosen = resolve_devices(device)[0]
    if chosen.startswith("vulkan"):
        raise ValueError(f"This benchmark trains on cpu or cuda:N, not {chosen}.")
    if model:
        samples = model_samples(data, model=model, seq_len=seq_len or 64)
    else:
        samples = word_samples(data, vocabulary=bench.SHAPE.vocabulary, seq_len=seq_len or 128)
    study = bench.Study(
        model=model or bench.SHAPE,
        samples=samples,
        device=chosen,
        steps=steps or (80 if model else 1200),
        batch_size=batch_size or (4 if model else 16),
    )
    seeds = seeds or (1 if model else 2)
    parameters = sum(parameter.numel() for parameter in bench.build_model(study.model, 0).parameters())
    name = next(found.name for found in list_devices() if found.id == chosen)
    if not as_json:
        say(f"{model or 'A new word-level transformer'}, {parameters:,} parameters, on {chosen} ({name})")
        say(
            f"{study.steps:,} steps of {study.batch_size} by {samples.inputs.shape[1]} tokens; "
            f"{len(samples.inputs):,} samples, {samples.held_out:,} of them held out; seeds: {seeds}"
        )

    def report(run: bench.Run, loss: float) -> None:
        print(f"rate {run.lr:g}, {run.state}, seed {run.seed}: {loss:.4f}", file=sys.stderr, flush=True)

    rows = bench.compare(study, rates, seeds, on_run=report)
    passed = all(row.passed for row in rows)
    if as_json:
        table = [{"lr": row.lr, "passed": row.passed} | dict(row.losses) for row in rows]
        print_json(
            {"device": name, "parameters": parameters, "steps": study.steps, "rows": table, "passed": passed}
        )
    else:
        print_table(
            ["rate", "fp32 AdamW", "log", "log - fp32", "classic", "classic - fp32", "fp32's seeds apart"],
            [
                [
                    f"{row.lr:g}",
                    f"{row.mean('fp32'):.3f}",
                    *(f"{row.mean('log'):.3f}", f"{row.excess('log'):+.3f}"),
                    *(f"{row.mean('classic'):.3f}", f"{row.excess('classic'):+.3f}"),
                    f"{max(row.losses['fp32']) - min(row.losses['fp32']):.3f}" if seeds > 1 else "",
                ]
                for row in rows
            ],
        )
        verdict = "PASS: log is" if passed else "FAIL: log is not"
        say(f"{verdict} within {bench.TOLERANCE} of fp32 AdamW at every rate.")
    if not passed:
        raise typer.Exit(1)


def _rates(text: str) -> list[float]:
    try:
        rates = list(dict.fromkeys(float(rate) for rate in text.split(",")))
    except ValueError:
        rates = [math.nan]
    if not all(0 < rate < math.inf for rate in rates):
        raise ValueError(f"--lr {text} is not a list of rates above 0, such as 5e-4,1e-3.")
    return rates


def register(app: typer.Typer) -> None:
    app.command()(quality)
