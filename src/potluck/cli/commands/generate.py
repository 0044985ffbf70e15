"""`potluck generate`."""

import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import layout_flags as flags
from potluck.cli import sampling_flags as choice
from potluck.cli.output import print_json, printable, say
from potluck.data.files import decode_whole, read_whole
from potluck.waiting import waiting_for


def register(app: typer.Typer) -> None:
    app.command()(generate)


def generate(
    model: flags.Model,
    prompt: Annotated[
        str | None, typer.Argument(help="The text to answer or continue.  [default: standard input]")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A file with a prompt on each line, for a batch.")
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="That file's encoding, or the input's.  [default: detected]"),
    ] = None,
    devices: flags.Devices = None,
    replicas: flags.Replicas = None,
    shares: flags.Shares = None,
    memory: flags.Memory = None,
    dtype: flags.Dtype = "auto",
    quantize: flags.Quantize = None,
    base: flags.Base = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add to a prompt.")] = 128,
    stop: choice.Stop = None,
    temperature: choice.Temperature = None,
    top_k: choice.TopK = None,
    top_p: choice.TopP = None,
    min_p: choice.MinP = None,
    repetition_penalty: choice.RepetitionPenalty = None,
    presence_penalty: choice.PresencePenalty = None,
    frequency_penalty: choice.FrequencyPenalty = None,
    seed: choice.Seed = None,
    system: choice.System = None,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, if it has one.")] = True,
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the text.")] = False,
) -> None:
    """Generate text with a language model. The speed goes to standard error.

    \b
    Examples:
      potluck generate --model HuggingFaceTB/SmolLM2-135M-Instruct "What is a potluck?"
      potluck generate --model out --devices vulkan:0,cpu --memory 300MiB,none "Once"
      potluck generate --model out --replicas vulkan:0+vulkan:1,cuda:0 --prompts prompts.txt
      potluck generate --model out --system "Sum it up." --temperature 0.7 --min-p 0.05 < notes.txt
    """
    if system is not None and not chat:
        raise ValueError(
            "--system is a message of a chat. Leave out --no-chat, or put its text in the prompt."
        )
    stops = choice.check_stops(stop)
    sampling = choice.options(
        temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, seed
    )
    texts = _prompts(prompt, prompts, encoding)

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
        result = Setup(model, devices, replicas, shares, memory, dtype, quantize, base).generate(
            texts,
            chat=chat,
            system=system,
            stops=stops,
            max_new_tokens=max_new_tokens,
            write=write if streams else None,
            **sampling,
        )
    figures = asdict(result)
    pairs = list(zip(texts, figures.pop("texts"), strict=True))
    if json:
        print_json({"outputs": [{"prompt": given, "text": text} for given, text in pairs], **figures})
        return
    say("" if streams else "\n\n".join(f"> {given}\n{text}" for given, text in pairs))
    if speed := result.prompt_tokens_per_second:
        print(f"{result.prompt_tokens} tokens of prompt, {speed:.1f} tokens/s", file=sys.stderr)
    print(f"{result.tokens} tokens, {result.tokens_per_second:.1f} tokens/s", file=sys.stderr)


def _prompts(prompt: str | None, path: Path | None, encoding: str | None) -> list[str]:
    if path is not None:
        if prompt is not None:
            raise ValueError("Give a prompt, or --prompts FILE, but not both.")
        return _lines(path, encoding)
    if prompt not in (None, "-"):
        if encoding is not None:
            raise ValueError("--encoding is that of --prompts FILE or of standard input. Leave it out.")
        return [prompt]
    data = b""
    if sys.stdin and (prompt == "-" or not sys.stdin.isatty()):
        with suppress(OSError):  # Such as under nohup, where it cannot be read.
            data = sys.stdin.buffer.read()
    if not data.strip():
        raise ValueError("Give a prompt: as an argument, on standard input, or with --prompts FILE.")
    return [decode_whole(data, "standard input", encoding).removesuffix("\n")]


def _lines(path: Path, encoding: str | None = None) -> list[str]:
    lines = [line for line in read_whole(path, encoding).split("\n") if line.strip()]
    if not lines:
        raise ValueError(f"{path} holds no prompt. Give a file with a prompt on each line.")
    return lines
