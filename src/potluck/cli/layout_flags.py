"""The flags that `generate`, `chat`, `serve` and `plan` share."""

from typing import Annotated

import typer

Model = Annotated[
    str, typer.Option(help="A Hugging Face folder or name, a GGUF file, owner/repo:TYPE, or an adapter.")
]
Base = Annotated[
    str | None,
    typer.Option(metavar="SOURCE", help="The adapter's base, if it has moved or is to be another."),
]
Devices = Annotated[str | None, typer.Option(help='Devices to put whole layers on, such as "vulkan:0,cpu".')]
Replicas = Annotated[
    str | None,
    typer.Option(help='Groups that each hold the model, divided: "vulkan:0+vulkan:1,cuda:0", or "auto".'),
]
Shares = Annotated[str | None, typer.Option(help='How a group divides the weights, such as "3,1".')]
Memory = Annotated[str | None, typer.Option(help='A limit for every device, or for each: "300MiB,none".')]
Dtype = Annotated[
    str,
    typer.Option(
        help="fp32, fp16 or bf16. auto is fp32 on CPUs, and else as stored. "
        "Quantized products may round their inputs unless it is fp32."
    ),
]
Quantize = Annotated[
    str | None, typer.Option(metavar="TYPE", help="Quantize the model as it opens, such as q4_k_m.")
]
