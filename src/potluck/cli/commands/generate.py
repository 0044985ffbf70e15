"""`potluck generate`."""

import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from potluck.cli import layout_flags as flags
from potluck.cli.output import print_json, printable, say
from potluck.data.files import decode_whole, read_whole
from potluck.waiting import waiting_for

_LARGEST = 1e30  # Settings reach the devices as 32-bit floats.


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
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add to a prompt.")] = 128,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this text. It may be repeated.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, help="0 is greedy.  [default: 0, or 1 with --top-k, --top-p or --min-p]"),
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(min=0, help="Sample from so many of the likeliest tokens.  [default: 0, for all]"),
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Sample from this much probability.  [default: 1]")
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Leave out tokens below this share of the likeliest's probability."),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(help="Above 1, the text's tokens are less likely again.  [default: the model's, or 1]"),
    ] = None,
    presence_penalty: Annotated[
        float | None, typer.Option(help="Taken from the score of each token that the reply has used.")
    ] = None,
    frequency_penalty: Annotated[
        float | None,
        typer.Option(help="Taken from a token's score for each time that the reply has used it."),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for the chat.")] = None,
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
    if "" in (stop or ()):
        raise ValueError("--stop is empty. Give the text that should end the reply.")
    filters = _given(top_k=top_k, top_p=top_p, min_p=min_p)
    penalties = _given(
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
    )
    if repetition_penalty is not None and repetition_penalty <= 0:
        raise ValueError(
            f"--repetition-penalty must be above 0, not {repetition_penalty:g}. 1 changes nothing."
        )
    sampling = _sampling(temperature, filters, seed) | penalties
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
        result = Setup(model, devices, replicas, shares, memory, dtype, quantize).generate(
            texts,
            chat=chat,
            system=system,
            stops=stop or (),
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


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _given(**options: float | None) -> dict[str, float]:
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if not abs(value) <= _LARGEST:
            raise ValueError(f"{_flag(name)} must be a finite number of ordinary size, not {value}.")
    return given


def _sampling(temperature: float | None, filters: dict[str, float], seed: int | None) -> dict[str, Any]:
    """The options of `generate`. Every filter is set, or else transformers' or the model's would apply."""
    chosen = _given(temperature=temperature).get("temperature", float(bool(filters)))
    if chosen:
        return {"do_sample": True, "temperature": chosen, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | filters
    if idle := ", ".join(map(_flag, filters | _given(seed=seed))):
        remedy = "Give a --temperature above 0 to sample."
        print(f"Greedy decoding makes no use of {idle}. {remedy}", file=sys.stderr)
    return {}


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
