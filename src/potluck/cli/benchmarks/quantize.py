"""`potluck bench quantize`."""

from typing import Annotated

import typer

from potluck.cli.bench_report import report
from potluck.cli.output import JsonFlag


def register(app: typer.Typer) -> None:
    app.command()(quantize)


def quantize(
    model: Annotated[
        str, typer.Option(help="A Hugging Face folder or name, or a GGUF file that is not quantized.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    type: Annotated[
        list[str] | None, typer.Option(help="Repeatable.  [default: q8_0, q6_k, q5_k_m, q4_k_m and q4_0]")
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, max=16384, help="Of Python's manual, to score on.")] = 2048,
    json: JsonFlag = False,
) -> None:
    """Measure how far quantizing moves a model's predictions, beside llama-quantize, which must be on PATH.

    \b
    Examples:
      potluck bench quantize
      potluck bench quantize --model openai-community/gpt2 --type q4_k_m
    """
    from potluck.bench.quantize import TYPES, rows
    from potluck.weights.mixes import check_mix

    report(rows(model, [check_mix(each) for each in type or TYPES], tokens), json)
