"""The flags of every command that trains a language model."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from potluck.recipes.options import OPTIMIZERS, PRECISIONS, JobOptions, flag

# For each field of JobOptions: what stands for its value in --help, and what it means.
_HELP = {
    "model": ("SOURCE", "A Hugging Face folder or name, a GGUF file, owner/repo:TYPE, or an adapter. "
              "Without it, a small byte-level transformer is trained from scratch."),
    "base": ("SOURCE", "The base of the adapter that --model names, if it has moved or is to be another."),
    "data": ("PATH", "Text, or chats, instructions or questions and answers as JSON, CSV, TSV or Parquet: "
             "a file, a folder, or a data set's owner/name. Without it, Python's reference manual."),
    "columns": ("PAIRS", "The data's own names for its columns or keys, as in question=Q,answer=A."),
    "encoding": ("NAME", "The encoding of every text file that is read, such as cp1252.  "
                 "[default: detected in each]"),
    "out": ("DIR", "A new folder for the model, metrics and checkpoints, or an earlier run's to resume."),
    "lora": ("RANK", "Train a LoRA adapter of this rank, and not the weights.  "
             "[default: 16 for a quantized model; else all the weights are trained]"),
    "lora_alpha": ("X", "The adapter's output is scaled by this over its rank.  [default: twice the rank]"),
    "lora_dropout": ("P", "Dropout on the adapter's input.  [default: 0]"),
    "lora_targets": ("NAMES", "Layers to adapt, such as q_proj,v_proj.  "
                     "[default: every linear layer but the output]"),
    "quantize": ("TYPE", "Quantize the model as it opens, such as q4_k_m, and train an adapter over it."),
    "steps": ("N", "Train for this many steps in all."),
    "epochs": ("N", "Train for this many passes over the data.  [default: 1]"),
    "batch_size": ("N", "Samples a step, over all devices.  [default: 8; 16 without --model]"),
    "micro_batch_size": ("N", "Samples that a device computes at once. Fewer need less memory."),
    "seq_len": ("N", "Tokens a sample, at most.  "
                "[default: with LoRA the longest example that fits; else 256, or 128 without --model]"),
    "pack": (None, "Put several examples in a row, each attending only to itself.  [default: with LoRA]"),
    "lr": ("RATE", "The peak learning rate, which falls along a cosine to a tenth.  "
           "[default: 1e-4; 2e-4 with LoRA; 4e-3 without --model]"),
    "warmup_steps": ("N", "Steps until the peak rate.  [default: a tenth of the run, up to 100]"),
    "weight_decay": ("X", "AdamW's weight decay."),
    "max_norm": ("X", "Clip the gradient to this norm; 0 for no clipping."),
    "optimizer": ("NAME", f"One of {', '.join(OPTIMIZERS)}. The last is torch's, with fp32 state."),
    "devices": ("IDS", 'auto, a count, or ids such as cuda:0,cpu. "potluck devices" lists them.'),
    "replicas": ("GROUPS", "In place of --devices: cuda:0+vulkan:1,cuda:1. Those joined by + share one copy "
                 "of the model, in stages.  [default: only if whole copies do not fit]"),
    "shares": ("RATIO", "Each device's part of a batch, such as 3,1; auto measures their speeds."),
    "memory": ("SIZE", "A limit for every device, or for each: 7GiB or 7GiB,none.  [default: what is free]"),
    "recompute": ("WHEN", "Compute activations again in place of keeping them: always, never, or auto for as "
                  "few as the memory needs."),
    "precision": ("NAME", f"One of {', '.join(PRECISIONS)}. auto is bf16 on GPUs that have it. "
                  "Weights stay in fp32."),
    "seed": ("N", "Decides the order of samples, dropout and new weights."),
    "eval_data": ("PATH", "Evaluate on this data, and train on all of --data."),
    "held_out": ("N", "Samples of --data kept for evaluation; 0 for none.  [default: 5%, up to 64]"),
    "eval_every": ("N", "Steps between evaluations.  [default: an eighth of the run, from 10 to 500]"),
    "patience": ("N", "Stop after this many evaluations with no better loss, and keep the best weights."),
    "checkpoint_every": ("N", "Steps between checkpoints.  [default: a minute's worth or more]"),
    "save_dtype": ("NAME", "fp32, fp16, bf16, or auto for the dtype that --model has.  [default: fp32]"),
    "plot": (None, "Draw the loss curve in loss.png."),
    "tensorboard": (None, "Log to TensorBoard, in the folder tensorboard inside --out."),
    "plan": (None, "Show the memory and time that the job needs, and one sample. Train and write nothing."),
}  # fmt: skip


def with_job_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of JobOptions, and pass them as its parameter `options`.

    typer reads a command's flags from its signature, so that is what this rewrites.
    """

    @functools.wraps(command)
    def with_options(**values: Any) -> None:
        chosen = {field.name: values.pop(field.name) for field in fields(JobOptions)}
        command(options=JobOptions(**chosen), **values)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = []
    for own in inspect.signature(command).parameters.values():
        if own.name != "options":
            parameters.append(own.replace(kind=keyword))
            continue
        for field in fields(JobOptions):
            metavar, meaning = _HELP[field.name]
            option = typer.Option(
                flag(field.name) + f"/--no-{field.name}" * (field.type == bool | None),
                metavar=metavar,
                help=meaning,
                parser=named_path if field.type == Path | None else None,
            )
            annotation = Annotated[field.type, option]  # type: ignore[name-defined]
            parameters.append(
                inspect.Parameter(field.name, keyword, default=field.default, annotation=annotation)
            )
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options


def named_path(text: str) -> Path:
    """A flag's path. An empty one is usually a shell variable that was not set."""
    if not text:
        raise typer.BadParameter('the path is empty. For the current folder, give ".".')
    return Path(text).expanduser()  # Shells leave the ~ in --out=~/run.
