"""`potluck convert`."""

from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import layout_flags as flags
from potluck.cli.output import say
from potluck.errors import Error
from potluck.waiting import waiting_for


def register(app: typer.Typer) -> None:
    app.command()(convert)


def convert(
    source: Annotated[
        str,
        typer.Argument(help="An adapter, a Hugging Face model, a GGUF file, or owner/repo:TYPE."),
    ],
    dest: Annotated[Path, typer.Argument(help="A name that ends in .gguf, or a folder.")],
    quantize: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="Such as q8_0, q6_k, q5_k_m, q4_k_m or q4_0. A folder takes f32, f16 or bf16.  "
            "[default: each tensor keeps its type, but a quantized one that an adapter changes is q8_0]",
        ),
    ] = None,
    adapter_only: Annotated[
        bool,
        typer.Option("--adapter-only", help="Do not merge. As GGUF, this is for llama.cpp's --lora."),
    ] = False,
    base: flags.Base = None,
    evaluate: Annotated[
        bool, typer.Option("--eval/--no-eval", help="Measure the result on the run's held-out samples.")
    ] = True,
    devices: Annotated[
        str | None,
        typer.Option(metavar="IDS", help="Where to measure it.  [default: GPUs, then the CPU]"),
    ] = None,
) -> None:
    """Write a language model as a GGUF file or a Hugging Face folder, with its adapter merged or alone.

    \b
    Examples:
      potluck convert tuned tuned.gguf
      potluck convert tuned adapter.gguf --adapter-only
      potluck convert HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --quantize q4_k_m
      potluck convert smol.gguf smol --quantize bf16
    """
    with waiting_for("loading PyTorch"):
        from potluck.devices.listing import resolve_devices
        from potluck.models import saving
        from potluck.models.loading import find_source
        from potluck.recipes import export
        from potluck.recipes.folder import is_run_folder
        from potluck.recipes.held_out import FILE, HeldOut

    if devices is not None:
        resolve_devices(devices)
    found, run = find_source(source, base=base), Path(source).expanduser()
    path = saving.convert(found, dest, quantize, merge=not adapter_only)
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    say(f"Wrote {path}, {size / 2**20:,.1f} MiB.")
    for line in export.how_to_run(path, found, merged=not adapter_only):
        say(line)
    if not (evaluate and is_run_folder(run)):
        return
    if (held_out := HeldOut.read(run)) is None:
        say(f"The held-out loss was not measured: the run kept no samples in {run / FILE}.")
        return
    try:
        for line in export.what_is_left(held_out, run, path, base, devices, merged=not adapter_only):
            say(line)
    except (Error, KeyboardInterrupt) as error:  # The conversion itself has succeeded.
        say(f"The held-out loss was not measured: {str(error) or 'it was interrupted.'}")
