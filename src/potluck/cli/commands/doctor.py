"""`potluck doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from potluck.cli.output import JsonFlag, print_json, print_table, say
from potluck.devices.sizes import format_size
from potluck.waiting import waiting_for

if TYPE_CHECKING:
    from potluck.checks.doctor import Examination
    from potluck.checks.trials import Outcome

_SIZES = (
    "Sizes are estimates for Q4_K_M in the memory that is free now: to run with 4,096 tokens, and to tune "
    'with LoRA on samples of 2,048. "potluck plan" and "potluck train --plan" answer for one model.'
)


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    devices: Annotated[
        str | None,
        typer.Option(help="Such as vulkan:0,cpu. By default all, but a software driver beside a real GPU."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Check each device's kernels against the CPU, measure it, and say which models it can hold.

    A fast path that gives wrong numbers is turned off for later runs, and the exit status is then 1. The
    report has nothing personal in it: paste it into a bug report.

    \b
    Examples:
      potluck doctor
      potluck doctor --devices vulkan:0 --json
    """
    with waiting_for("loading PyTorch"):
        from potluck.checks.doctor import describe_system, examine, missing_vulkan
        from potluck.devices.listing import list_devices, resolve_devices

    listed = {device.id: device for device in list_devices()}
    if devices is None:
        real = [name for name, device in listed.items() if device.type != "software"]
        chosen = real if len(real) > 1 else list(listed)
    else:
        chosen = list(dict.fromkeys(resolve_devices(devices, vulkan=True)))
    system, notes, found = describe_system(), missing_vulkan(), []
    if not json:
        say("\n".join([*(f"{name}: {fact}" for name, fact in system.items()), *notes]))
    for name in chosen:
        found.append(examine(listed[name]))
        if not json:
            _print(found[-1])
    if json:
        print_json({"system": system, "notes": notes, "devices": list(map(asdict, found))})
    else:
        say(f"\n{_SIZES}")
    if not all(each.speeds and all(finding.first.right for finding in each.findings) for each in found):
        raise typer.Exit(1)


def _print(found: "Examination") -> None:
    device = found.device
    say(f"\n## {device.id}: {device.name}\n")
    memory = f"{format_size(device.memory_free)} free of {format_size(device.memory_total)}"
    say("; ".join(filter(None, [device.type, memory, device.driver, ", ".join(device.features)])))
    if found.findings:
        say()
        rows = [[each.check, _worded(each.first), _worded(each.last)] for each in found.findings]
        columns = 3 if found.off else 2
        print_table(["check", "result (difference)", "now"][:columns], [row[:columns] for row in rows])
    if found.off:
        say(f"\nTurned off: {', '.join(found.off)}. That costs speed. A newer driver may help.")
    if not found.usable:
        say("\nIt is wrong even without its fast paths, so jobs will refuse it. A newer driver may help.")
    if speeds := found.speeds:
        say()
        rates = {
            "fp32 products": f"{speeds.fp32_flops / 1e9:,.1f} GFLOP/s",
            "fp16 products": f"{speeds.fp16_flops / 1e9:,.1f} GFLOP/s",
            "reading fp32 weights": f"{speeds.bandwidth / 1e9:,.2f} GB/s",
            "reading Q4_K weights": f"{speeds.quantized_bandwidth / 1e9:,.2f} GB/s",
            "copies to and from the host": f"{speeds.transfer / 1e9:,.2f} GB/s",
        }
        print_table(["work", "speed"], list(rates.items())[: 4 if device.kind == "cpu" else 5])
    if found.models:
        say()
        print_table(
            ["model", "runs", "tunes", "tokens/s at most"],
            [
                [
                    fit.size,
                    fit.runs,
                    fit.tunes,
                    f"{fit.tokens_per_second:,.1f}" if fit.tokens_per_second else "",
                ]
                for fit in found.models
            ],
        )
    for note in found.notes:
        say(f"\n{note}")


def _worded(outcome: "Outcome") -> str:
    if outcome.fault:
        return f"FAILED ({outcome.fault.splitlines()[0][:200]})"
    if outcome.difference is None:
        return "not used"
    return f"{'ok' if outcome.right else 'WRONG'} ({outcome.difference:.0e})".replace("0e+00", "0")
