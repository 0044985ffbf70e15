"""The speed and memory of LoRA on a Q4_K_M file of random weights, each in a process of its own."""

import json
import random
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from potluck.bench.finetune import rival
from potluck.bench.finetune.trials import Measured, measure, time_command, write_text
from potluck.bench.generation.llama_cpp import write_model
from potluck.bench.harness.models import random_model
from potluck.bench.harness.processes import run_fresh
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import rival_device
from potluck.recipes.options import JobOptions

CASES = ("speed", "chats", "start")
RANK = 16
_GIB = 1 << 30
_CHATS = 40, 400  # The tokens of the shortest and of the longest.
_LIMITS = {"8b": "7GiB"}
_TARGETS = {("8b", "cuda"): 1.3, ("8b", "vulkan"): 0.6, ("1b", "vulkan"): 1.0}


@dataclass(frozen=True)
class Setup:
    model: str
    devices: Sequence[str]
    memory: str | None
    batch_size: int
    length: int
    steps: int
    rival: bool


def rows(cases: Collection[str], setup: Setup) -> Iterator[Row]:
    homes = {device: rival_device(device) if setup.rival else None for device in setup.devices}
    homes = {device: home for device, home in homes.items() if home and home != "cpu"}
    if homes:
        rival.check()
    with tempfile.TemporaryDirectory(prefix="potluck-") as root:
        full, chats = jobs(setup, Path(root))

        def on(device: str, job: JobOptions) -> JobOptions:
            return replace(job, devices=device, out=Path(tempfile.mkdtemp(dir=root)) / "run")

        work: dict[tuple[str, str], Callable[[], Measured]] = {}
        for device in setup.devices:
            work["full", device] = partial(measure, on(device, full))
            if "chats" in cases:
                work["chats", device] = partial(measure, on(device, chats))
        for home in dict.fromkeys(homes.values() if "speed" in cases else ()):
            shape = setup.batch_size, setup.length
            work["rival", str(home)] = partial(
                rival.measure, setup.model, str(home), RANK, shape, setup.steps
            )
        write = partial(write_model, setup.model, Path(str(full.model)), mix="Q4_K_M")
        found = dict(
            zip(work, run_fresh([(each, {}) for each in work.values()], import_peft, write), strict=True)
        )
        for device in setup.devices:
            ours, row = found["full", device], partial(Row, device=device)
            if "speed" in cases:
                yield from _speed_rows(
                    setup.model, device, ours, found.get(("rival", homes.get(device) or ""))
                )
            if "chats" in cases:
                name = f"{setup.model}, chats of {_CHATS[0]} to {_CHATS[1]} tokens"
                yield row(name, "tokens/s", found["chats", device].speed, "full rows", ours.speed, 0.85)
            if "start" in cases:
                for _ in range(2):  # The first compiles the evaluation, which the jobs above leave out.
                    seconds, held = time_command(replace(on(device, full), held_out=None, steps=2))
                row = partial(row, lower_is_better=True)
                yield row(f"{setup.model}, from the command to its first step", "s", seconds)
                yield row(f"{setup.model}, host memory beyond the mapped file", "GiB", held / _GIB)


def _speed_rows(model: str, device: str, ours: Measured, theirs: Measured | None) -> Iterator[Row]:
    row, name = partial(Row, device=device), rival.NAME if theirs else ""
    target = _TARGETS.get((model, device.partition(":")[0])) if theirs else None
    yield row(
        f"{model}, full rows",
        "tokens/s",
        ours.speed,
        name,
        theirs and theirs.speed,
        target,
        detail=ours.detail,
    )
    if peak := ours.peak / _GIB:
        yield row(
            f"{model}, memory on the device", "GiB", peak, name, theirs and theirs.peak / _GIB, None, True
        )
    yield peak_row(model, device, ours)


def peak_row(job: str, device: str, ours: Measured) -> Row:
    row = partial(Row, f"{job}, the plan's peak", "GiB", ours.planned / _GIB, device=device)
    if not ours.peak:
        return row(detail="the driver reports no usage")
    return row("measured", ours.peak / _GIB, "1 to 1.1", met=ours.peak <= ours.planned <= 1.1 * ours.peak)


def jobs(setup: Setup, folder: Path) -> tuple[JobOptions, JobOptions]:
    """On text in full rows, and on replies of all lengths, with about as many tokens in a step."""
    tokens, draw = setup.batch_size * setup.length, random.Random(0)
    write_text(folder / "text.txt", tokens * (setup.steps + 1))
    examples = max(1, round(2 * tokens / sum(_CHATS)))
    replies = ("a" * (draw.randint(*_CHATS) - 4) for _ in range(8 * examples * setup.steps))
    lines = [json.dumps({"prompt": "a", "completion": reply}) for reply in replies]
    (folder / "chats.jsonl").write_text("\n".join(lines))
    full = JobOptions(
        model=str(folder / f"{setup.model}.gguf"),
        data=folder / "text.txt",
        out=folder,
        lora=RANK,
        steps=setup.steps,
        batch_size=setup.batch_size,
        seq_len=setup.length,
        memory=setup.memory or _LIMITS.get(setup.model),
        held_out=0,
    )
    return full, replace(full, data=folder / "chats.jsonl", batch_size=examples, seq_len=None)


def import_peft() -> None:
    import_module("peft")
    random_model("tiny", torch.float32)
