"""Decoding beside transformers, on one device and sharded; replicas; and a plan's memory beside the real."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from potluck.bench.scheduler_models import random_model
from potluck.bench.scheduler_rows import Row, in_turn
from potluck.inference.api import schedule, shard
from potluck.models.pretrained import import_transformers
from potluck.models.streamers import Stopwatch

_PROMPT = 32


def rows(name: str, device: str, tokens: int, rounds: int) -> Iterator[Row]:
    """Batch 1, greedy, after a prompt of 32 tokens. fp32 on the CPU, and fp16 elsewhere."""
    kind = device.partition(":")[0]
    home = device if kind == "cuda" else "cuda:0" if kind == "vulkan" and torch.cuda.is_available() else "cpu"
    model = random_model(name, torch.float32 if kind == "cpu" else torch.float16, home)
    model.generation_config.eos_token_id = None
    ids = torch.randint(3, model.config.vocab_size, (1, _PROMPT))
    with schedule(model, devices=device) as one, shard(model, replicas=[[device, device]]) as two:
        runs: list[Callable[[], float]] = [
            partial(_speed, one, ids, tokens),
            partial(_speed, two, ids, tokens),
        ]
        runs.append(partial(_speed, model, ids.to(home), min(tokens, 32)))
        if home != "cpu":
            runs.append(_in_a_cuda_graph(model, ids.to(home), tokens))
        speeds = [[run() for run in runs] for _ in range(rounds + 1)]
    whole, halves, eager, *graphed = map(statistics.median, zip(*speeds[1:], strict=True))
    case, peer = f"{name} on {device}", f"transformers on {home}"
    yield Row(case, whole, peer, eager, "tokens/s", 10 if kind == "cuda" else None)
    for speed in graphed:
        yield Row(case, whole, f"{peer}, CUDA graph", speed, "tokens/s", 1.2 if kind == "cuda" else None)
    if kind == "cpu":
        yield Row(
            f"{case}, two shards", 1e3 / halves, peer, 1e3 / eager, "ms/token", 1.15, lower_is_better=True
        )
        yield _replicas(model, rounds)
    else:
        yield Row(
            f"{case}, two shards", halves, "unsharded", whole, "tokens/s", 0.6 if kind == "cuda" else 0.36
        )
    if kind != "vulkan":  # There the plan's blocks are all that is allocated.
        yield _peak_memory(name, model, device)


def _speed(generator: Any, ids: torch.Tensor, tokens: int) -> float:
    watch = Stopwatch()
    generator.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False, streamer=watch
    )
    return watch.steps_per_second


def _in_a_cuda_graph(model: Any, ids: torch.Tensor, tokens: int) -> Callable[[], float]:
    """The peer at its best: a static cache, and a step that feeds itself and never waits for the host."""
    length = _PROMPT + tokens + 8
    cache = import_transformers().StaticCache(config=model.config, max_cache_len=length)
    token, position = ids[:, -1:].clone(), torch.zeros(1, 1, dtype=torch.long, device=ids.device)
    slots = torch.arange(length, device=ids.device)

    @torch.no_grad()
    def step() -> None:
        mask = (slots <= position)[None, None]
        output = model(
            token, attention_mask=mask, position_ids=position, past_key_values=cache, use_cache=True
        )
        token.copy_(output.logits.argmax(-1))
        position.add_(1)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(ids.device):
        step()
        step()
        with torch.cuda.graph(graph):
            step()

    def speed() -> float:
        cache.reset()
        position.fill_(_PROMPT)
        torch.cuda.synchronize(ids.device)
        start = time.perf_counter()
        for _ in range(tokens):
            graph.replay()
        torch.cuda.synchronize(ids.device)
        return tokens / (time.perf_counter() - start)

    speed.step = step  # type: ignore[attr-defined]  # The graph reads the tensors that `step` holds.
    return speed


def _replicas(model: Any, rounds: int) -> Row:
    ids, cores = torch.randint(model.config.vocab_size, (64, 16)), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with shard(model, replicas=[["cpu"], ["cpu"]]) as two, shard(model, replicas=[["cpu"]]) as one:
            both, alone = in_turn(lambda: two(ids), lambda: one(ids), rounds=rounds)
    finally:
        torch.set_num_threads(cores)
    return Row(
        "two one-core replicas, 64 x 16 tokens", len(ids) / both, "one", len(ids) / alone, "rows/s", 1.8
    )


def _peak_memory(name: str, model: Any, device: str) -> Row:
    ids = torch.randint(model.config.vocab_size, (4, 128))
    with schedule(model, devices=device) as program:
        planned = program.plan(ids).peak_bytes[0]
        if device == "cpu":  # The weights are the model's own tensors, which exist already.
            with torch.profiler.profile(profile_memory=True) as profile:
                program(ids)
            events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())  # type: ignore[union-attr]
            changes = (event.nbytes() for event in events if event.name() == "[memory]")
            measured = max(itertools.accumulate(changes)) + sum(
                weight.nbytes for weight in model.parameters()
            )
        else:
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            for _ in range(2):
                program(ids)
            measured = torch.cuda.max_memory_allocated(device) - before
    return Row(f"{name} planned peak, 4 x 128 tokens", planned / 2**20, "measured", measured / 2**20, "MiB")
