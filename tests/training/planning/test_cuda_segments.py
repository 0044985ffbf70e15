"""A plan for CUDA covers what torch's caching allocator would reserve, and not only what tensors take.

The step's own code runs on tensors with no memory, and a model of the allocator follows what it asks for.
"""

import functools
import weakref

import pytest
import torch
from backends.vulkan.conftest import driver  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training.planning import hollow

import potluck
from potluck.backends.allocate import aligned
from potluck.backends.torch import cross_entropy, cuda_quantized
from potluck.backends.torch.codegen import compile_split, written_in_place
from potluck.backends.torch.cuda_graphs import segment_bytes
from potluck.training.planning import host, workers

MIB = 1 << 20
WORKSPACE = 2 * 32 * MIB  # cuBLAS's, on the largest cards: the worker's, and that of the first-use check.

# As a first stage is: an unpacked weight is four times any of its activations.
STAGE = functools.partial(hollow.adapted_llama, num_hidden_layers=18, vocab_size=4096)


class Allocator(TorchDispatchMode):
    """It takes the smallest gap that fits, or else a new segment. As for a CUDA graph, it frees none."""

    def __init__(self):
        super().__init__()
        self.segments = {True: [], False: []}  # For small tensors and for large. Each lists [owner, bytes].

    @property
    def reserved(self):
        return sum(size for pool in self.segments.values() for segment in pool for _, size in segment)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        known, result = storages([args, kwargs]), function(*args, **kwargs or {})
        for key, storage in storages(result).items():
            if key not in known and storage.nbytes():
                weakref.finalize(storage, self.free, self.take(key, aligned(storage.nbytes(), 512)), key)
        return result

    def take(self, owner, size):
        pool = self.segments[small := size <= MIB]
        if not any(user is None and room >= size for segment in pool for user, room in segment):
            pool.append(
                [[None, 2 * MIB if small else 20 * MIB if size < 10 * MIB else aligned(size, 2 * MIB)]]
            )
        room, i, j = min(
            (room, i, j)
            for i, segment in enumerate(pool)
            for j, (user, room) in enumerate(segment)
            if user is None and room >= size
        )
        splits = room - size > (0 if small else MIB)
        pool[i][j : j + 1] = [[owner, size], [None, room - size]] if splits else [[owner, room]]
        return pool[i]

    @staticmethod
    def free(segment, owner):
        joined = []
        for user, size in segment:
            if user in (None, owner) and joined and joined[-1][0] is None:
                joined[-1][1] += size
            else:
                joined.append([None if user == owner else user, size])
        segment[:] = joined


def storages(tree):
    return {id(each := x.untyped_storage()): each for x in tree_leaves(tree) if torch.is_tensor(x)}


def empty(value):
    return torch.empty(tuple(map(int, value.shape)), dtype=value.dtype, device="meta")


@pytest.mark.slow
@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize(
    ("make", "shape", "gib"),
    [
        (hollow.adapted_llama, (2, 2048), 3),
        (STAGE, (1, 1024), 3),
        (hollow.adapted_llama, (2, 2048), 7),
        (hollow.adapted_llama, (10, 401), 7),
        (hollow.adapted_llama, (6, 401), 7),
        (hollow.adapted_llama, (1, 32768), 11),
        (hollow.llama, (8, 2048), 16),
    ],
)
def test_an_8b_models_plan_covers_the_allocators_segments(make, shape, gib, driver, monkeypatch):  # noqa: F811
    hollow.pretend_gpus(monkeypatch, bf16=True)
    steps, described = [], workers.described
    monkeypatch.setattr(host, "available_memory", lambda: 128 << 30)
    monkeypatch.setattr(workers, "described", lambda *given: steps.append(given[1]) or described(*given))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, shape)]
    given = {"batch_size": shape[0], "devices": "cuda:0", "precision": "bf16", "memory": gib << 30}
    (planned,) = potluck.plan_training(make("8b", max_position_embeddings=32768), data, **given).peak_bytes

    monkeypatch.setattr("triton.JITFunction.run", lambda *_, **__: None)
    monkeypatch.setattr(
        cross_entropy, "product", lambda a, b: a.new_empty(len(a), b.shape[1], dtype=torch.float32)
    )
    monkeypatch.setattr(cross_entropy, "unpacked", lambda *given: cuda_quantized.dequantize(*given)[0])
    schedule, allocator = steps[-1].schedule, Allocator()
    allocator.free(allocator.take("seed", segment_bytes(schedule.memory[0].private)), "seed")
    for split in (schedule.lowerings[run].code for run in schedule.runs):
        function = compile_split(split, torch.device("meta"), {v: empty(v) for v in written_in_place(split)})
        inputs = list(map(empty, split.inputs))
        with allocator:
            function(*inputs)
    reserved = planned - schedule.memory[0].private + allocator.reserved + WORKSPACE
    print(f"{reserved / MIB:.0f} MiB reserved, of {planned / MIB:.0f} planned")
    assert reserved <= planned <= 1.1 * reserved
