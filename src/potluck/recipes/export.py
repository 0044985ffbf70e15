"""What to tell someone who has converted a model: how to run it, and how much of its tuning is left."""

import os
from collections.abc import Iterator
from pathlib import Path

from potluck.models.adapters.folder import is_adapter
from potluck.models.loading import Source
from potluck.recipes.held_out import HeldOut
from potluck.system.terminal import in_turn, quote, writing
from potluck.waiting import waiting_for

_NOTABLE = 0.1  # The part of what training gained whose loss deserves a remedy.


def how_to_run(path: Path, source: Source, merged: bool) -> Iterator[str]:
    """Lines with commands for a POSIX shell."""
    if path.is_dir():
        yield f"To run it:  potluck chat --model {_word(path)}"
        return
    base, flags, modelfile = path, [], [f"FROM {_in_modelfile(path)}"]
    if not merged:
        base = source.file or path.with_name(f"{path.stem}-base.gguf")
        if source.base.quantize or not source.file:
            base = path.with_name(f"{path.stem}-base.gguf")
            quantize = f" --quantize {source.base.quantize.lower()}" if source.base.quantize else ""
            yield f"First write its base:  potluck convert {_word(source.base.name)} {_word(base)}{quantize}"
        flags = ["--lora", _word(path)]
        modelfile = [f"FROM {_in_modelfile(base)}", f"ADAPTER {_in_modelfile(path)}"]
        if source.adapter and source.tokenizer().chat_template != source.base_tokenizer().chat_template:
            flags += ["--chat-template-file", _word(source.adapter / "chat_template.jinja")]
    name = "".join(c if c.isascii() and c.isalnum() else "-" for c in path.stem.lower()).strip("-") or "tuned"
    file = _word(path.with_suffix(".Modelfile"))
    yield f"In llama.cpp:  {' '.join(['llama-cli', '-m', _word(base), *flags])}"
    yield f"In Ollama:     {writing(modelfile, file)}"
    yield " " * 15 + in_turn(f"ollama create {name} -f {file}", f"ollama run {name}")


def what_is_left(
    held_out: HeldOut, run: Path, path: Path, base: str | None, devices: str | None, *, merged: bool
) -> Iterator[str]:
    """Lines on the held-out loss of what is at `path`, beside that of the run that it was made from."""
    with waiting_for("measuring the held-out loss (Ctrl-C skips that)"):
        tuned = held_out.loss(str(run), base, devices) if held_out.after is None else held_out.after
        if merged:
            written = held_out.loss(str(path), None, devices)
        else:  # An adapter alone is written exactly, so only another base can change the loss.
            written = (
                tuned if base is None or held_out.after is None else held_out.loss(str(run), base, devices)
            )
    before = held_out.before
    since = "" if before is None else f", and {before:.3f} before training"
    yield f"Held-out loss: {written:.3f} as written, against {tuned:.3f} for {run}{since}."
    if merged and before is not None and before - tuned > 0 and written - tuned > _NOTABLE * (before - tuned):
        lost = (written - tuned) / (before - tuned)
        alone = ", or --adapter-only" if is_adapter(str(run)) else ""
        yield f"That loses {lost:.0%} of what training gained. To keep it, give --quantize more bits{alone}."


def _word(path: str | Path) -> str:
    return quote(f"./{path}" if str(path).startswith("-") else str(path))


def _in_modelfile(path: Path) -> str:
    return f'"{os.path.abspath(path)}"'
