"""`potluck bench adamw`."""

from dataclasses import asdict
from typing import Annotated

import typer

from potluck.cli.output import JsonFlag, print_json, print_table, say

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def register(app: typer.Typer) -> None:
    app.command()(adamw)


def adamw(
    size: Annotated[int, typer.Option(min=1, help="Elements in each tensor.")] = 1 << 22,
    steps: Annotated[int, typer.Option(min=1, help="Steps to check, and rounds to time.")] = 10,
    device: Annotated[
        str, typer.Option(help='"cpu", "cuda:N", "vulkan:N", or "auto" for the best.')
    ] = "auto",
    dtype: Annotated[str, typer.Option(help="fp32, bf16 or fp16.")] = "fp32",
    codes: Annotated[str, typer.Option(help="The state's format: log or classic.")] = "log",
    tensors: Annotated[int, typer.Option(min=1, help="How many tensors of that size.")] = 1,
    gpt2: Annotated[bool, typer.Option("--gpt2", help="Take GPT-2's 148 tensors instead.")] = False,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads, if not torch's default.")] = None,
    instructions: Annotated[str | None, typer.Option(help="A CPU kernel, such as AVX2 or portable.")] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also time the rivals that are installed.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Check AdamW4bit against its reference, and time it. Exits with 1 if they differ.

    \b
    Examples:
      potluck bench adamw --size 1000000 --steps 20
      potluck bench adamw --gpt2 --device cuda:0 --dtype bf16 --compare
      potluck bench adamw --gpt2 --device vulkan:0 --compare
    """
    import torch

    from potluck.bench.adamw import GPT2_SIZES, run
    from potluck.devices.listing import resolve_devices

    dtype_name = _DTYPES.get(dtype.lower(), dtype.lower())
    if dtype_name not in _DTYPES.values():
        raise ValueError(f"--dtype takes fp32, bf16 or fp16, not {dtype!r}.")
    chosen = resolve_devices(device)[0]
    if threads:
        torch.set_num_threads(threads)
    sizes = GPT2_SIZES if gpt2 else [size] * tensors
    report = run(sizes, steps, chosen, getattr(torch, dtype_name), codes, compare, instructions)

    agreement, share = report.agreement, report.bandwidth / report.copy_bandwidth
    verdict = "PASS" if agreement.passed else "FAIL"
    if json:
        print_json({"result": verdict, "share_of_copy": share, **asdict(report)})
    else:
        say(f"{sum(sizes):,} {dtype_name} elements, {steps} steps, on {chosen}: {report.kernel}")
        say(f"Largest absolute difference from the reference: {agreement.difference:.3g}")
        say(
            f"Unequal codes: {agreement.unequal_codes:,} of {agreement.codes:,}, "
            f"{agreement.distant_codes:,} by more than one"
        )
        say(verdict)
        say(f"Mean kernel time: {1000 * report.kernel_seconds:.4f} ms")
        say(
            f"Bandwidth: {report.bandwidth / 1e9:,.1f} GB/s, "
            f"{share:.1%} of a plain copy's {report.copy_bandwidth / 1e9:,.1f} GB/s\n"
        )
        ours = report.timings[0]
        print_table(
            ["optimizer", "step, ms", "/ ours", "lone step, ms", "/ ours", "first step, s", "state, B/param"],
            [
                [
                    timing.name,
                    f"{1000 * timing.step:.3f}",
                    f"{timing.step / ours.step:.2f}",
                    f"{1000 * timing.lone_step:.3f}",
                    f"{timing.lone_step / ours.lone_step:.2f}",
                    f"{timing.first_step:.2f}",
                    f"{timing.state_bytes:.4f}",
                ]
                for timing in report.timings
            ],
        )
        for reason in report.left_out:
            say(f"Left out: {reason}")
    if not agreement.passed:
        raise typer.Exit(1)
