"""`potluck convert`."""

from pathlib import Path
from typing import Annotated

import typer

from potluck.cli.output import say
from potluck.waiting import waiting_for


def register(app: typer.Typer) -> None:
    app.command()(convert)


def convert(
    source: Annotated[
        str, typer.Argument(help="A Hugging Face folder or name, a GGUF file, or owner/repo:TYPE on the Hub.")
    ],
    dest: Annotated[Path, typer.Argument(help="A name that ends in .gguf, or a folder.")],
    quantize: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="Such as q8_0, q6_k, q5_k_m, q4_k_m or q4_0. A folder takes f32, f16 or bf16.  "
            "[default: each tensor keeps its type]",
        ),
    ] = None,
) -> None:
    """Write a language model as a GGUF file or a Hugging Face folder, a tensor at a time.

    \b
    Examples:
      potluck convert HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --quantize q4_k_m
      potluck convert smol.gguf smol --quantize bf16
    """
    with waiting_for("loading PyTorch"):
        from potluck.models import saving

    path = saving.convert(source, dest, quantize)
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    say(f"Wrote {path}, {size / 2**20:,.1f} MiB.")
