"""How long a user waits: for the first token, for the first training step, and at a new length.

Every figure comes from a process of its own, through potluck's public calls alone. The clock starts with
torch and transformers imported and the model built on the CPU, and before any device is opened.
"""

import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import potluck
from potluck.bench.harness.models import random_model
from potluck.bench.harness.processes import run_fresh
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import rival_device, timer, waiter
from potluck.models.streamers import Stopwatch

Batch = dict[str, torch.Tensor]

_PROMPT, _NEW_TOKENS = 32, 16
_REPEATS = 3  # Of each length: once new, and then known.
_CACHES = (  # Where potluck, torch, Triton and the drivers keep what they have compiled.
    "XDG_CACHE_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "__GL_SHADER_DISK_CACHE_PATH",
    "MESA_SHADER_CACHE_DIR",
)


@dataclass(frozen=True)
class Trial:
    """What one process measures."""

    model: str
    lengths: int  # How many new ones.
    device: str
    eager: bool  # Whether transformers runs the model itself, in place of potluck.


def rows(case: str, devices: Sequence[str], model: str | None, lengths: int, rival: bool) -> Iterator[Row]:
    """A case's rows. Each device begins with empty caches. The rival runs once, and last."""
    measure, default_model = CASES[case]
    model, first = model or default_model, case.startswith("first")
    homes = {device: rival_device(device) if rival else None for device in devices}
    trials = [Trial(model, lengths, device, eager=False) for device in homes for _ in range(1 + first)]
    trials += [Trial(model, lengths, home, eager=True) for home in dict.fromkeys(homes.values()) if home]
    with tempfile.TemporaryDirectory(prefix="potluck-") as root:
        caches = {trial: dict.fromkeys(_CACHES, tempfile.mkdtemp(dir=root)) for trial in trials}
        jobs = [(partial(measure, trial), {} if trial.eager else caches[trial]) for trial in trials]
        results = list(run_fresh(jobs, prepare=partial(random_model, "tiny", torch.float16)))

    def runs(device: str | None, eager: bool) -> list[list[float]]:
        return [r for t, r in zip(trials, results, strict=True) if (t.device, t.eager) == (device, eager)]

    for device, home in homes.items():
        ours, theirs = runs(device, eager=False), next(iter(runs(home, eager=True)), [])
        against, name = f"eager transformers on {home}" if home else "", f"{case}, {model}"
        row = partial(Row, unit="s", rival=against, lower_is_better=True, device=device)
        if first:
            for when, (seconds, *later) in zip(("empty caches", "second process"), ours, strict=True):
                detail = f"{_NEW_TOKENS} tokens after {later[0]:.2f} s" if later else ""
                yield row(f"{name}, {when}", ours=seconds, theirs=next(iter(theirs), None), detail=detail)
            continue
        extra, known = _extra_seconds(ours[0])
        for which, pick in (("median", statistics.median), ("worst", max)):
            yield row(
                f"{name}, extra time, {which} of {lengths}",
                ours=pick(extra),
                theirs=pick(_extra_seconds(theirs)[0]) if theirs else None,
                detail=f"a known length takes {known:.3f} s",
            )


def _extra_seconds(seconds: list[float]) -> tuple[list[float], float]:
    """What each length but the first cost beyond its quickest repeat, and the median of those repeats."""
    groups = [seconds[start : start + _REPEATS] for start in range(_REPEATS, len(seconds), _REPEATS)]
    return [new - min(known) for new, *known in groups], statistics.median(min(g[1:]) for g in groups)


def _first_token(trial: Trial) -> list[float]:
    """Seconds to the first token, and to the last, which shows any wait that was only put off."""
    model, watch = random_model(trial.model, torch.float16), Stopwatch()
    ids = torch.randint(3, model.config.vocab_size, (1, _PROMPT))
    start = time.perf_counter()
    program, ids = _program(model, trial), ids.to(trial.device if trial.eager else "cpu")
    program.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS, do_sample=False, streamer=watch
    )
    return [watch.times[1] - start, watch.times[-1] - start]  # The prompt is streamed first.


def _first_step(trial: Trial) -> list[float]:
    ids = torch.randint(3, 512, (2, 32 if trial.model == "tiny" else 2048))
    return _step_seconds(trial, [{"input_ids": ids, "labels": ids}])


def _new_step(trial: Trial) -> list[float]:
    batches = [
        batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}
        for batch in _padded_batches(trial)
    ]
    return _step_seconds(trial, batches)


def _new_call(trial: Trial) -> list[float]:
    program = _program(random_model(trial.model, torch.float16), trial)

    @torch.no_grad()
    def call(batch: Batch) -> None:
        inputs = {key: tensor.to(trial.device if trial.eager else "cpu") for key, tensor in batch.items()}
        program(**inputs, use_cache=False).logits[0, 0, 0].item()  # Reading a result waits for it.

    return [timer(partial(call, batch))() for batch in _padded_batches(trial)]


def _program(model: Any, trial: Trial) -> Any:
    return model.to(trial.device) if trial.eager else potluck.schedule(model, devices=trial.device)


def _padded_batches(trial: Trial) -> list[Batch]:
    """Batches of 8 rows of 40 to 400 tokens, padded to the longest. Each comes `_REPEATS` times."""
    least, batches = 4 if trial.model == "tiny" else 40, []
    for longest in random.Random(0).sample(range(least + 1, 10 * least + 1), trial.lengths + 1):
        mask = torch.arange(longest) < torch.linspace(least, longest, 8)[:, None]
        batch = {"input_ids": torch.randint(3, 512, mask.shape), "attention_mask": mask.long()}
        batches += [batch] * _REPEATS
    return batches


def _step_seconds(trial: Trial, batches: list[Batch]) -> list[float]:
    """How long each batch's step took in mixed precision, the first with all that comes before it."""
    model = random_model(trial.model, torch.float32).train()
    size = len(batches[0]["input_ids"])
    samples = [{key: rows[i] for key, rows in batch.items()} for batch in batches for i in range(size)]
    times = [time.perf_counter()]
    if trial.eager:
        optimizer = torch.optim.AdamW(model.to(trial.device).parameters(), fused=True)
        for batch in batches:
            with torch.autocast(torch.device(trial.device).type, torch.bfloat16):
                inputs = {key: tensor.to(trial.device) for key, tensor in batch.items()}
                loss = model(**inputs, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            waiter(trial.device)()
            times.append(time.perf_counter())
    else:
        potluck.train(
            model,
            samples,
            batch_size=size,
            epochs=1,
            shuffle=False,
            devices=[trial.device],
            precision="bf16",
            on_step=lambda _: times.append(time.perf_counter()),
            verbose=False,
        )
    return [later - earlier for earlier, later in itertools.pairwise(times)]


# Each case's measurement, and its model unless another is asked for.
CASES: dict[str, tuple[Callable[[Trial], list[float]], str]] = {
    "first-token": (_first_token, "1b"),
    "first-step": (_first_step, "1b"),
    "new-step": (_new_step, "135m"),
    "new-call": (_new_call, "135m"),
}
