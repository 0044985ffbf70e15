"""`potluck generate`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import layout_flags as flags
from potluck.cli.output import print_json, printable, say
from potluck.data.files import read_whole
from potluck.waiting import waiting_for


def register(app: typer.Typer) -> None:
    app.command()(generate)


def generate(
    model: flags.Model,
    prompt: Annotated[str | None, typer.Argument(help="The text to answer or continue.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A file with a prompt on each line, for a batch.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="That file's encoding.  [default: detected]")
    ] = None,
    devices: flags.Devices = None,
    replicas: flags.Replicas = None,
    shares: flags.Shares = None,
    memory: flags.Memory = None,
    dtype: flags.Dtype = "auto",
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add to a prompt.")] = 128,
    temperature: Annotated[
        float, typer.Option(min=0, help="0 is greedy; above that, tokens are sampled.")
    ] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample from this much probability.")] = 1,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, if it has one.")] = True,
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the text.")] = False,
) -> None:
    """Generate text with a language model. The speed goes to standard error.

    \b
    Examples:
      potluck generate --model HuggingFaceTB/SmolLM2-135M-Instruct "What is a potluck?"
      potluck generate --model out --devices vulkan:0,cpu --memory 300MiB,none "Once"
      potluck generate --model out --replicas vulkan:0+vulkan:1,cuda:0 --prompts prompts.txt
    """
    if (prompt is None) == (prompts is None):
        raise ValueError("Give a prompt, or --prompts FILE, but not both.")
    if encoding is not None and prompts is None:
        raise ValueError("--encoding is that of --prompts FILE. Give the file, or leave --encoding out.")
    texts = [prompt or ""] if prompts is None else _lines(prompts, encoding)

    sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p} if temperature else {}
    streams = prompts is None and not json
    with ExitStack() as waiting:
        waiting.enter_context(waiting_for("preparing the first token" if streams else "generating"))
        with waiting_for("loading PyTorch"):
            import torch

            from potluck.inference.pretrained import Setup

        def write(text: str) -> None:
            waiting.close()
            print(printable(text), end="", flush=True)

        torch.seed() if seed is None else torch.manual_seed(seed)
        result = Setup(model, devices, replicas, shares, memory, dtype).generate(
            texts, chat=chat, max_new_tokens=max_new_tokens, write=write if streams else None, **sampling
        )
    pairs = list(zip(texts, result.texts, strict=True))
    if json:
        outputs = [{"prompt": given, "text": text} for given, text in pairs]
        print_json(
            {"outputs": outputs, "tokens": result.tokens, "tokens_per_second": result.tokens_per_second}
        )
        return
    say("" if streams else "\n\n".join(f"> {given}\n{text}" for given, text in pairs))
    print(f"{result.tokens} tokens, {result.tokens_per_second:.1f} tokens/s", file=sys.stderr)


def _lines(path: Path, encoding: str | None = None) -> list[str]:
    lines = [line for line in read_whole(path, encoding).split("\n") if line.strip()]
    if not lines:
        raise ValueError(f"{path} holds no prompt. Give a file with a prompt on each line.")
    return lines
