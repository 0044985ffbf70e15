"""Run a function's ATen operations on a Vulkan backend alone, and compare with torch.

This records operations as they run, which is a hundred times quicker than `torch.export`. Memory starts as
NaNs, with a guard band after every region, so reading or writing out of bounds shows.
"""

import dataclasses
import os
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from potluck.backends.allocate import allocate
from potluck.backends.interface import Region, Split
from potluck.backends.vulkan.compiler import lowering
from potluck.compiler.passes.decompose import decompose
from potluck.devices.vulkan.api import Commands, enumerate_all, vk
from potluck.ir.builder import Builder
from potluck.ir.ops import Op, Value
from potluck.ir.sizes import Varying, VaryingFloat

GUARD = 256
# Of the largest output. Halves get two roundings' worth, since torch rounds after every operation.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def needs(present, what, switch="POTLUCK_REQUIRE_VULKAN"):
    if not present:
        (pytest.fail if os.environ.get(switch) == "1" else pytest.skip)(f"needs {what}")


def needs_drivers():
    """The folder of AMD's and Intel's drivers, and of a newer lavapipe."""
    folder = Path.home() / ".cache/potluck-ci"
    present = all((folder / name).exists() for name in ("mesa-backports", "lavapipe-26.2"))
    needs(present, "the drivers of .ci/install-drivers", "POTLUCK_REQUIRE_DRIVERS")
    return folder


def validation_is_installed():
    try:
        layers = enumerate_all(
            Commands(None, "Vulkan").vkEnumerateInstanceLayerProperties, vk.VkLayerProperties
        )
    except OSError:
        return False
    return any(layer.layerName == b"VK_LAYER_KHRONOS_validation" for layer in layers)


def rand(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**31)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (0, 100) if dtype == torch.uint8 else (-50, 50)
    return torch.randint(low, high, shape, generator=generator).to(dtype)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs):
        super().__init__()
        self.builder, self.alive = Builder(), list(inputs)
        self.inputs = [Value(f"x{i}", tuple(x.shape), x.dtype) for i, x in enumerate(inputs)]
        self.values = dict(zip(map(id, inputs), self.inputs, strict=True))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        named = tree_map(
            lambda x: self.values[id(x)] if isinstance(x, torch.Tensor) else x, (args, kwargs or {})
        )
        result = func(*args, **(kwargs or {}))
        tensors = tree_leaves(result)
        outputs = self.builder.call(func, *named, [(tuple(t.shape), t.dtype) for t in tensors])
        self.alive += tensors
        self.values.update(zip(map(id, tensors), outputs, strict=True))
        return result


def record(function, inputs, limits):
    """The split, and what torch computes. Every operation must be supported, whole or in parts."""
    with torch.inference_mode():  # Where operations such as `linear` arrive whole.
        inputs = [x.clone() for x in inputs]
        with _Recorder(inputs) as recorder:
            expected = tree_leaves(function(*inputs))
    graph = recorder.builder.graph(recorder.inputs, [recorder.values[id(x)] for x in expected])
    graph = decompose(graph, lambda op: lowering.supports(op, limits))
    assert not [op.name for op in graph.ops if not lowering.supports(op, limits)]
    outputs = tuple(dataclasses.replace(value) for value in graph.outputs)
    copies = [
        Op(torch.ops.aten.clone.default, (old,), {}, (new,))
        for old, new in zip(graph.outputs, outputs, strict=True)
    ]
    return Split((*graph.ops, *copies), graph.inputs, outputs), expected


def marked(split, other=None):
    """The split with `Varying` for each number that differs in `other`, or with no other, for all above 1."""
    values = {}

    def mark(own, theirs):
        if isinstance(own, Value):
            return values.setdefault(own, Value(own.name, mark(own.shape, theirs.shape), own.dtype))
        if isinstance(own, list | tuple):
            return type(own)(mark(*pair) for pair in zip(own, theirs, strict=True))
        if type(own) in (int, float) and (own != theirs if other else own > 1):
            return Varying(own) if type(own) is int else VaryingFloat(own)
        return own

    twin = other or split
    ops = [
        Op(op.target, mark(op.args, its.args), op.kwargs, mark(op.outputs, its.outputs))
        for op, its in zip(split.ops, twin.ops, strict=True)
    ]
    return Split(tuple(ops), mark(split.inputs, twin.inputs), mark(split.outputs, twin.outputs))


def execute(backend, lowered, inputs):
    """The split's outputs, and then its inputs as it leaves them."""
    split = lowered.split
    spots, sizes = allocate(lowered.temporaries, backend.alignment, backend.largest_block)
    values, spans, end = (*split.outputs, *split.inputs), [], GUARD
    for nbytes in [*(value.nbytes for value in values), *sizes]:
        spans.append((end, nbytes))
        end += nbytes + -nbytes % GUARD + GUARD
    block = backend.allocate(end)
    places = [Region(block, *span) for span in spans]
    scratch = [
        Region(block, places[len(values) + spot.block].offset + spot.offset, life.nbytes)
        for spot, life in zip(spots, lowered.temporaries, strict=True)
    ]
    replay = backend.bind(lowered, dict(zip(values, places, strict=False)), scratch)
    try:
        backend.upload(Region(block, 0, end), torch.full((end,), 255, dtype=torch.uint8))
        for place, tensor in zip(places[len(split.outputs) :], inputs, strict=False):
            backend.upload(place, tensor)
        replay()
        memory = backend.download(Region(block, 0, end), Value("all", (end,), torch.uint8))().clone()
    finally:
        replay.close()
        backend.free(block)
    results = [
        memory[p.offset : p.offset + p.nbytes].clone().view(v.dtype).view(v.shape)
        for v, p in zip(values, places, strict=False)
    ]
    for start, nbytes in spans:
        memory[start : start + nbytes] = 255
    assert (memory == 255).all(), "something was written outside its region"
    return results


def assert_matches(actual, expected, tolerance=None):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not expected.is_floating_point():
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return
    finite = expected[expected.isfinite()]
    largest = finite.abs().max().item() if finite.numel() else 0
    atol = (TOLERANCE[expected.dtype] if tolerance is None else tolerance) * largest
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True)


def compare(backend, function, *inputs, tolerance=None, mark=None, **limits):
    """Assert that the backend computes what torch does, pretending to have `limits`. Returns the lowering.

    `mark` takes the split, and returns it with some sizes as `Varying`.
    """
    real = backend.limits
    backend.limits = dataclasses.replace(real, **limits)
    try:
        split, expected = record(function, inputs, backend.limits)
        lowered = backend.lower(mark(split) if mark else split)
        results = execute(backend, lowered, inputs)
    finally:
        backend.limits = real
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=False)):
        try:
            assert_matches(actual, wanted, tolerance)
        except AssertionError as error:
            raise AssertionError(f"output {index}: {error}") from None
    return lowered


def shaders(lowered):
    return [dispatch.kernel.shader for level in lowered.code.levels for dispatch in level]
