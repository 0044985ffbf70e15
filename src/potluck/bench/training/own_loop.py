"""A loop around `potluck.wrap`, beside `potluck.train`, `potluck train` and eager torch."""

import copy
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import potluck
from potluck.bench.finetune.speeds import RANK
from potluck.bench.finetune.trials import measure, write_text
from potluck.bench.generation.llama_cpp import write_model
from potluck.bench.harness.models import language_model
from potluck.bench.harness.rows import Row
from potluck.bench.training.workloads import Workload, next_token
from potluck.models.pretrained import import_transformers
from potluck.recipes.job import best_precision
from potluck.recipes.options import JobOptions

CASES = ("loop", "trainer", "images", "loading")
WARM_UP = 3  # Steps that do not count. The arena has its size only after the optimizer's first.


@dataclass(frozen=True)
class Trial:
    device: str
    rival: str  # Where eager torch runs.
    steps: int
    tiny: bool  # Sizes that only show that the benchmark runs.


def rows(case: str, trial: Trial) -> Iterator[Row]:
    row = partial(Row, unit="steps/s", device=trial.device)
    if case == "trainer":
        yield _trainer(trial)
    if case == "loading":
        yield _loading(trial)
    for name in {"loop": ("GPT-2", "ResNet-50"), "images": ("ResNet-50", "ViT-B")}.get(case, ()):
        work, precision = _workload(name, trial.tiny), "bf16" if case == "images" else None
        ours = _wrapped(work, trial, precision)
        if precision:
            theirs = _loop(copy.deepcopy(work.model).to(trial.rival), work, trial.rival, trial.steps, True)
            yield row(f"{name}, mixed precision", ours=ours, rival=trial.rival, theirs=theirs, target=0.5)
        else:
            theirs = _train(work, trial)
            yield row(f"{name}, a plain loop", ours=ours, rival="potluck.train", theirs=theirs, target=0.9)


def _workload(name: str, tiny: bool) -> Workload:
    torch.manual_seed(0)
    if name == "GPT-2":
        model = language_model("random:tiny" if tiny else "random:gpt2")
        tokens = torch.randint(model.config.vocab_size, (2, 16) if tiny else (8, 512))
        return Workload(model, TensorDataset(tokens), next_token, len(tokens))
    transformers, (count, side) = import_transformers(), (2, 32) if tiny else (64, 224)
    if name == "ResNet-50":
        sizes: dict[str, Any] = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
        config = transformers.ResNetConfig(num_labels=1000, **sizes if tiny else {})
    else:
        sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1}
        config = transformers.ViTConfig(num_labels=1000, image_size=side, **sizes if tiny else {})
    data = TensorDataset(torch.randn(count, 3, side, side), torch.randint(1000, (count,)))
    return Workload(transformers.AutoModelForImageClassification.from_config(config), data, _classify, count)


def _classify(model: nn.Module, batch: Any) -> torch.Tensor:
    return model(pixel_values=batch[0], labels=batch[1]).loss


def _wrapped(work: Workload, trial: Trial, precision: str | None) -> float:
    model = potluck.wrap(copy.deepcopy(work.model), trial.device)
    try:
        return _loop(model, work, "cpu", trial.steps, bool(precision))
    finally:
        potluck.unwrap(model)


def _loop(model: nn.Module, work: Workload, home: str, steps: int, autocast: bool) -> float:
    """The batch starts on the host in every step, and the loss is read."""
    optimizer, ends = potluck.AdamW4bit(model.train().parameters()), []
    for _ in range(WARM_UP + steps):
        with torch.autocast(torch.device(home).type, torch.bfloat16, autocast):
            loss = work.loss_fn(model, [tensor.to(home) for tensor in work.data.tensors])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
    return _speed(ends)


def _loading(trial: Trial) -> Row:
    work = _workload("GPT-2", trial.tiny)
    alone = 1 / _train(work, trial)
    loaded = 1 / _train(work, trial, loading=alone)
    case = "GPT-2, samples as slow to load as a step"
    return Row(case, "ms", 1000 * loaded, "the step alone", 1000 * alone, 1.15, True, device=trial.device)


@dataclass(frozen=True)
class _Samples:
    """Indices, each of which keeps Python busy for so many seconds, as decoding a file would."""

    count: int
    seconds: float

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        end = time.perf_counter() + self.seconds
        while time.perf_counter() < end:
            pass
        return index


def _train(work: Workload, trial: Trial, loading: float = 0.0) -> float:
    """Its batch is ready too, once the samples have taken `loading` seconds in all."""
    ends: list[float] = []
    potluck.train(
        work.model,
        _Samples(work.batch_size, loading / work.batch_size),
        work.loss_fn,
        collate_fn=lambda samples: [tensor[: len(samples)] for tensor in work.data.tensors],
        batch_size=work.batch_size,
        steps=WARM_UP + trial.steps,
        max_norm=1.0,
        devices=[trial.device],
        on_step=lambda _: ends.append(time.perf_counter()),
        verbose=False,
    )
    return _speed(ends)


def _speed(ends: list[float]) -> float:
    return 1 / median(later - earlier for earlier, later in itertools.pairwise(ends[WARM_UP - 1 :]))


def _trainer(trial: Trial) -> Row:
    """LoRA on every linear layer of a Q4_K_M file, in the precision that the command chooses."""
    name, (size, length) = ("tiny", (2, 16)) if trial.tiny else ("1b", (2, 2048))
    steps = WARM_UP + trial.steps
    with tempfile.TemporaryDirectory(prefix="potluck-") as root:
        write_model(name, file := Path(root, "base.gguf"), mix="Q4_K_M")
        write_text(text := Path(root, "text.txt"), size * length * (steps + 1))
        sizes: dict[str, Any] = {"steps": steps, "batch_size": size, "seq_len": length, "held_out": 0}
        job = JobOptions(
            model=str(file), data=text, out=Path(root, "run"), devices=trial.device, lora=RANK, **sizes
        )
        theirs = measure(job).speed
        ours = size * length * _with_the_trainer(job, (size, length))
    case = f"{name}, Trainer with LoRA"
    return Row(case, "tokens/s", ours, "potluck train", theirs, 0.8, device=trial.device)


def _with_the_trainer(job: JobOptions, shape: tuple[int, int]) -> float:
    transformers, peft = import_transformers(), import_module("peft")
    base, _ = potluck.load(str(job.model))
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    potluck.wrap(
        model, job.devices, precision="bf16" if best_precision([job.devices], vulkan=True) == "bf16" else None
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, base.config.vocab_size, shape)]
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(
        job.out, max_steps=job.steps, per_device_train_batch_size=shape[0], **quiet
    )
    ends: list[float] = []
    clock = transformers.TrainerCallback()
    note: Callable[..., None] = lambda *_, **__: ends.append(time.perf_counter())  # noqa: E731
    clock.on_step_end = note
    trainer = transformers.Trainer(model, arguments, train_dataset=data * (job.steps or 1), callbacks=[clock])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    potluck.unwrap(model)
    return _speed(ends)
