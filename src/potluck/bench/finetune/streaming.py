"""Jobs that fit only by streaming from the host, beside the same jobs with all of the card's memory."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

import potluck
from potluck.backends.rates import rates_of
from potluck.backends.registry import open_backend
from potluck.bench.finetune.speeds import RANK, import_peft, peak_row
from potluck.bench.finetune.trials import Measured, measure_training
from potluck.bench.generation.llama_cpp import write_model
from potluck.bench.harness.models import random_model
from potluck.bench.harness.processes import run_fresh
from potluck.bench.harness.rows import Row
from potluck.devices.sizes import format_size

_GIB = 1 << 30


class Case(NamedTuple):
    name: str
    adapter: bool  # On Q4_K_M. Otherwise all weights are trained, in bfloat16.
    samples: int
    length: int
    memory: int
    target: float | None  # The part of its speed with no limit. None if it only has to run.


CASES = (  # Sized for the 8B model.
    Case("QLoRA", True, 2, 2048, 3 * _GIB, 0.8),
    Case("QLoRA on one long sample", True, 1, 32768, 11 * _GIB, None),
    Case("all weights", False, 8, 2048, 16 * _GIB, 0.6),
)


def rows(model: str, devices: Sequence[str], steps: int, cases: Sequence[Case] = CASES) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="potluck-") as root:
        write_model(model, file := Path(root) / f"{model}.gguf", mix="Q4_K_M")
        for device in devices:
            row = partial(Row, device=device)
            (link,) = run_fresh([(partial(_link, device), {})], import_peft)
            yield row("the link to the host", "GB/s", link)
            for case in cases:
                limits = [case.memory, None] if case.target else [case.memory]
                job = partial(_measure, model, file, device, steps, case)
                ours, *free = run_fresh([(partial(job, each), {}) for each in limits], import_peft)
                tokens = case.samples * case.length
                name = f"{model}, {case.name}, {tokens:,} tokens in {format_size(case.memory)}"
                rival, theirs = ("no limit", free[0].speed) if free else ("", None)
                yield row(name, "tokens/s", ours.speed, rival, theirs, case.target, detail=ours.detail)
                yield peak_row(name, device, ours)


def _link(device: str) -> float:
    with closing(open_backend(device)) as backend:
        return rates_of(backend).streaming / 1e9


def _measure(name: str, file: Path, device: str, steps: int, case: Case, memory: int | None) -> Measured:
    if case.adapter:
        peft = import_module("peft")
        model = peft.get_peft_model(
            potluck.load(file)[0], peft.LoraConfig(r=RANK, target_modules="all-linear")
        )
    else:
        model = random_model(name, torch.bfloat16)
    tokens = torch.randint(model.config.vocab_size, (case.samples, case.length))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    options: dict[str, Any] = {
        "batch_size": case.samples,
        "steps": steps,
        "precision": "bf16",
        "verbose": False,
    }
    train = partial(potluck.train, model, data, devices=device, memory=memory, **options)
    return measure_training(device, lambda on_step: train(on_step=on_step).plan)
