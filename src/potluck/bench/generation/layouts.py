"""Decoding beside transformers, on one device and sharded; replicas; and a plan's memory beside the real."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from potluck import schedule, shard
from potluck.bench.harness.models import peak_bytes, random_model
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import Timer, best_torch_device, medians, timer, waiter
from potluck.models.pretrained import import_transformers
from potluck.models.streamers import Stopwatch

_PROMPT = 32


def rows(name: str, device: str, tokens: int, rounds: int) -> Iterator[Row]:
    """Batch 1, greedy, after a prompt of 32 tokens. fp32 on the CPU, and fp16 elsewhere."""
    kind = device.partition(":")[0]
    home, on_cuda = best_torch_device() if kind == "vulkan" else device, kind == "cuda"
    model = random_model(name, torch.float32 if kind == "cpu" else torch.float16, home)
    ids = torch.randint(3, model.config.vocab_size, (1, _PROMPT))
    with schedule(model, devices=device) as one, shard(model, replicas=[[device, device]]) as two:
        sides: list[Timer] = [partial(_speed, program, ids, tokens) for program in (one, two)]
        sides.append(partial(_speed, model, ids.to(home), min(tokens, 32)))
        if home != "cpu":
            sides.append(_in_a_cuda_graph(model, ids.to(home), tokens))
        whole, sharded, eager, *graphed = medians(*sides, rounds=rounds)
    case, rival = f"{name} on {device}", f"transformers on {home}"
    yield Row(case, "tokens/s", whole, rival, eager, 10 if on_cuda else None)
    for speed in graphed:
        yield Row(case, "tokens/s", whole, f"{rival}, CUDA graph", speed, 1.2 if on_cuda else None)
    case += ", two shards"
    if kind == "cpu":
        yield Row(case, "ms/token", 1e3 / sharded, rival, 1e3 / eager, 1.15, lower_is_better=True)
        yield _replicas(model, rounds)
    else:
        yield Row(case, "tokens/s", sharded, "unsharded", whole, 0.6 if on_cuda else 0.36)
    if kind != "vulkan":  # There the plan's blocks are all that is allocated.
        yield _peak_memory(name, model, device)


def _speed(generator: Any, ids: torch.Tensor, tokens: int) -> float:
    watch = Stopwatch()
    generator.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False, streamer=watch
    )
    return watch.steps_per_second


def _in_a_cuda_graph(model: Any, ids: torch.Tensor, tokens: int) -> Timer:
    """The rival at its best: a static cache, and a step that feeds itself and never waits for the host."""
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
        return 1 / timer(graph.replay, waiter(str(ids.device)), tokens)()

    speed.step = step  # type: ignore[attr-defined]  # The graph reads the tensors that `step` holds.
    return speed


def _replicas(model: Any, rounds: int) -> Row:
    ids, cores = torch.randint(model.config.vocab_size, (64, 16)), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with shard(model, replicas=[["cpu"], ["cpu"]]) as two, shard(model, replicas=[["cpu"]]) as one:
            both, alone = medians(timer(lambda: two(ids)), timer(lambda: one(ids)), rounds=rounds)
    finally:
        torch.set_num_threads(cores)
    return Row("two one-core replicas, 64 x 16 tokens", "rows/s", 64 / both, "one", 64 / alone, 1.8)


def _peak_memory(name: str, model: Any, device: str) -> Row:
    ids = torch.randint(model.config.vocab_size, (4, 128))
    with schedule(model, devices=device) as program:
        planned = program.plan(ids).peak_bytes[0]
        measured = peak_bytes(timer(lambda: program(ids), calls=1 if device == "cpu" else 2), device)
    if device == "cpu":  # There the weights are the model's own tensors, which existed before.
        measured += sum(weight.nbytes for weight in model.parameters())
    return Row(f"{name} planned peak, 4 x 128 tokens", "MiB", planned / 2**20, "measured", measured / 2**20)
