"""`potluck devices`."""

from dataclasses import asdict

import typer

from potluck.cli.output import JsonFlag, print_json, print_table, say
from potluck.devices.sizes import format_size
from potluck.waiting import waiting_for


def register(app: typer.Typer) -> None:
    app.command()(devices)


def devices(json: JsonFlag = False) -> None:
    """List this machine's devices, and the kernels that each will use.

    \b
    Examples:
      potluck devices
      potluck devices --json
    """
    with waiting_for("looking for devices"):
        with waiting_for("loading PyTorch"):
            from potluck.recipes.survey import survey

        found = survey()
    if json:
        print_json([asdict(device) | {"kernels": asdict(kernels)} for device, kernels in found])
        return
    print_table(
        ["id", "name", "type", "memory", "free", "optimizer", "inference"],
        [
            [
                device.id,
                device.name,
                device.type,
                format_size(device.memory_total),
                format_size(device.memory_free),
                kernels.optimizer,
                kernels.inference,
            ]
            for device, kernels in found
        ],
    )
    say()
    for device, kernels in found:
        if details := "; ".join(filter(None, [device.driver, ", ".join(device.features), kernels.note])):
            say(f"{device.id}: {details}")
