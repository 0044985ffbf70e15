"""`potluck chat`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from potluck.cli import layout_flags as flags
from potluck.cli import sampling_flags as choice
from potluck.cli.output import printable, say
from potluck.data.files import decode_whole
from potluck.waiting import waiting_for

if TYPE_CHECKING:
    from potluck.inference.conversation import Conversation
    from potluck.inference.program import Program

_KEYS = "Alt-Enter adds a line, Ctrl-C ends a reply, /clear starts over, and /exit or Ctrl-D leaves."


def register(app: typer.Typer) -> None:
    app.command()(chat)


def chat(
    model: flags.Model,
    devices: flags.Devices = None,
    replicas: flags.Replicas = None,
    shares: flags.Shares = None,
    memory: flags.Memory = None,
    dtype: flags.Dtype = "auto",
    quantize: flags.Quantize = None,
    base: flags.Base = None,
    context: Annotated[
        int | None, typer.Option(min=2, help="The most tokens to remember.  [default: the model's context]")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens of a reply.")] = 2048,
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
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="That of piped input.  [default: detected]")
    ] = None,
) -> None:
    """Talk with a language model. If input is piped, each line is a message.

    \b
    Examples:
      potluck chat --model tuned
      potluck chat --model llama.gguf --system "Answer in French." --temperature 0.7 --min-p 0.05
      potluck chat --model tuned < questions.txt > answers.txt
    """
    stops = choice.check_stops(stop)
    sampling = choice.options(
        temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, seed
    )
    with waiting_for("loading PyTorch"):
        import torch

        from potluck.inference.conversation import Conversation, TooLong
        from potluck.inference.pretrained import Setup

    torch.seed() if seed is None else torch.manual_seed(seed)
    setup = Setup(model, devices, replicas, shares, memory, dtype, quantize, base)
    opened, tokenizer = setup.open()
    conversation = Conversation(
        opened,
        tokenizer,
        system=system,
        context=context,
        max_new_tokens=max_new_tokens,
        stops=stops,
        sampling=sampling,
        notify=_note,
    )
    if not tokenizer.chat_template:
        _note('This model has no chat template, so it reads the turns after "User:" and "Assistant:".')
    typing = bool(sys.stdin) and sys.stdin.isatty()
    with setup.start(opened) as program:
        for text in _typed() if typing else _piped(encoding):
            if text.strip() in ("/exit", "/quit", "/bye"):
                break
            if text.strip() in ("/help", "/?"):
                _note(_KEYS)
            elif text.strip() == "/clear":
                conversation.messages.clear()
                _note("The conversation starts over.")
            elif text.strip():
                try:
                    _answer(conversation, program, text, typing)
                except TooLong as error:
                    if not typing:  # A script would pair the later replies with the wrong messages.
                        raise
                    _note(str(error))


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _answer(conversation: "Conversation", program: "Program", text: str, typing: bool) -> None:
    """Before the first token, Ctrl-C takes the message back. After it, the reply ends and is kept."""
    presses: list[int] = []
    with ExitStack() as handlers, ExitStack() as waiting:
        waiting.enter_context(waiting_for("reading the message"))
        handlers.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))

        def write(piece: str) -> None:
            waiting.close()
            if typing:
                signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
            print(printable(piece), end="", flush=True)

        try:
            turn = conversation.reply(program, text, write, lambda: bool(presses))
        except KeyboardInterrupt:
            if not typing:
                raise
            waiting.close()
            _note("\nInterrupted. The model will not remember this message.")
            return
    say()
    ending = ", interrupted" if presses else f", cut off by {turn.cut_by}" if turn.cut_by else ""
    if typing or ending:
        _note(f"({turn.tokens} tokens, {turn.tokens_per_second:.1f} tokens/s{ending})")


def _typed() -> Iterator[str]:
    """History lasts for the session alone: nothing that is typed reaches the disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        "> ", key_bindings=keys, prompt_continuation="  ", output=create_output(always_prefer_tty=True)
    )
    _note(_KEYS)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):  # It clears the line.
                # The terminal's undecodable bytes come as surrogates, which no tokenizer takes.
                yield session.prompt().encode(errors="replace").decode()


def _piped(encoding: str | None) -> Iterator[str]:
    """Lines of UTF-8 are answered as they come. To detect another encoding takes all of the input."""
    for line in sys.stdin.buffer if sys.stdin else ():
        plain = encoding is None and b"\0" not in line and line.decode(errors="ignore").encode() == line
        data = line if plain else line + sys.stdin.buffer.read()
        yield from decode_whole(data, "standard input", "utf-8" if plain else encoding).split("\n")
