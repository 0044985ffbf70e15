import ctypes
import functools
import mmap
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from weights.random_blocks import random_blocks

from potluck.backends.interface import Split
from potluck.backends.torch import cpu as backend
from potluck.bench.harness.models import peak_bytes
from potluck.errors import Error
from potluck.ir.library import REFERENCES
from potluck.ir.ops import Op, Value
from potluck.weights import operations
from potluck.weights.formats import FORMATS
from potluck.weights.kernels import cpu
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_LINEAR

linear, dequantize = REFERENCES[QUANTIZED_LINEAR], REFERENCES[DEQUANTIZE]
each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["portable", "AVX2", "AVX-512 VNNI", "NEON"])
def instructions(request, monkeypatch):
    if request.param not in (sets := cpu.instruction_sets()):
        pytest.skip(f"This processor lacks {request.param}.")
    monkeypatch.setattr(cpu, "instruction_sets", lambda: sets[: sets.index(request.param) + 1])


def widths(name):
    return (256, 768) if FORMATS[name].size == 256 else (32, 256, 608)


def rounded(x):
    groups = x.unflatten(-1, (-1, 32))
    top = groups.abs().amax(-1, keepdim=True)
    return ((groups * (torch.tensor(127.0) / top)).round() * top / 127).flatten(-2)


def assert_near(found, expected, share=1e-5):
    torch.testing.assert_close(found, expected, rtol=0, atol=share * float(expected.abs().max()))


def test_the_c_descriptions_are_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools/cpu_formats.py"))
    assert tool["HEADER"].read_text() == tool["header"](), "Run tools/cpu_formats.py, and install again."


@each_format
def test_any_bytes_unpack_to_the_references_very_numbers(name, instructions):
    for columns in widths(name):
        blocks = torch.randint(256, (3, 50, FORMATS[name].row_bytes(columns)), dtype=torch.uint8)
        found, expected = (call(blocks, name, torch.float32) for call in (DEQUANTIZE, dequantize))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@each_format
def test_products_are_the_references_of_the_input_or_of_its_rounding(name, instructions):
    for columns in widths(name):
        blocks, bias = random_blocks(name, 37, columns), torch.randn(37)
        x = torch.randn(261, columns) * torch.randn(columns).exp()
        for exact in (True, False):
            expected = linear(x if exact else rounded(x), blocks, bias, name, True)
            for rows in (1, 3, 4, 7, 16, 17, 261):
                assert_near(QUANTIZED_LINEAR(x[:rows], blocks, bias, name, exact), expected[:rows])


@each_format
def test_the_largest_codes_and_inputs_overflow_no_sum(name, instructions):
    form, x = FORMATS[name], torch.tensor([1.0, -1.0, 1.0, -1.0, 1.0])[:, None].expand(5, 256)
    blocks = torch.tensor([0, 0x7F, 0x80, 0xFF], dtype=torch.uint8)[:, None, None]
    blocks = blocks.repeat(1, 256 // form.size, form.nbytes)
    for start in {form.scale, form.offset} - {None}:
        blocks[..., start : start + 2 - form.power_of_two] = 0x78 if form.power_of_two else 0x38
    for rows in (2, 5):
        arguments = x[:rows], blocks.flatten(1), None, name, False
        assert_near(QUANTIZED_LINEAR(*arguments), linear(*arguments))


@pytest.mark.parametrize(("name", "span"), [("Q4_0", 32), ("Q8_0", 32), ("Q4_K", 256), ("Q6_K", 256)])
def test_rounding_errs_no_more_than_llama_cpps(name, span):
    blocks, x = random_blocks(name, 256, 1024), torch.randn(64, 1024) * torch.randn(1024).exp()
    groups = x.unflatten(-1, (-1, span))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    theirs = ((groups / scales).round() * (scales.half() if span == 32 else scales)).flatten(-2)
    exact = linear(x, blocks, None, name, True)
    error = (QUANTIZED_LINEAR(x, blocks, None, name, False) - exact).norm()
    # For small blocks the two differ only in the scale's precision, so either may be ahead by a hair.
    assert 0 < error <= 1.005 * (linear(theirs, blocks, None, name, True) - exact).norm()


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("exact", [True, False])
def test_what_is_not_finite_reaches_its_own_row_and_zeros_stay(name, exact, instructions):
    blocks = random_blocks(name, 20, 512)
    for rows in (2, 5, 20):
        for bad in (torch.nan, torch.inf, -torch.inf):
            x = torch.zeros(rows, 512)
            x[-1] = 1e-40
            x[1, int(torch.randint(512, ()))] = bad
            y = QUANTIZED_LINEAR(x, blocks, None, name, exact)
            assert not y[1].isfinite().any()
            assert not y[0].any()
            assert (y[2:].abs() < 1e-30).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_any_dtype_and_strides_serve_across_panels(dtype, monkeypatch):
    monkeypatch.setattr(cpu, "_PANEL", 7 * 512)
    whole, bias = random_blocks("Q5_K", 40, 1024), torch.randn(20, dtype=dtype)
    share = max(1e-5, torch.finfo(dtype).eps)
    for blocks in (whole[::2, 352:], whole[:20, :352].T.contiguous().T, whole[:1, :352].expand(20, -1)):
        assert torch.equal(DEQUANTIZE(blocks, "Q5_K", dtype), dequantize(blocks, "Q5_K", dtype))
        for shape in ((), (2, 3), (2, 10)):
            x = torch.randn(512, *shape, 2, dtype=dtype)[..., 0].movedim(0, -1)
            expected = linear(x, blocks, bias, "Q5_K", True)
            assert_near(QUANTIZED_LINEAR(x, blocks, bias, "Q5_K", True), expected, share)
            assert_near(QUANTIZED_LINEAR(x, blocks, bias, "Q5_K", False), expected, 0.03)


def test_empty_tensors_give_empty_results_and_misfits_an_error():
    blocks = random_blocks("Q4_0", 4, 64)
    assert QUANTIZED_LINEAR(torch.ones(0, 64), blocks, None, "Q4_0", False).shape == (0, 4)
    assert QUANTIZED_LINEAR(torch.ones(2, 64), blocks[:0], None, "Q4_0", False).shape == (2, 0)
    assert DEQUANTIZE(blocks[:0], "Q4_0", torch.float32).shape == (0, 64)
    with pytest.raises(ValueError, match=r"\[2, 32\] does not fit a Q4_0 weight of \[4, 64\]"):
        QUANTIZED_LINEAR(torch.ones(2, 32), blocks, None, "Q4_0", False)
    with pytest.raises(ValueError, match="34 bytes each"):
        DEQUANTIZE(blocks, "Q8_0", torch.float32)


@each_format
def test_nothing_is_read_past_the_end_of_a_mapping(name, instructions):
    blocks, page = random_blocks(name, 3, widths(name)[-1]), mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, 2 * page), dtype=torch.uint8)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + page), ctypes.c_size_t(page), 0) == 0
    )
    last = memory[page - blocks.numel() : page].view_as(blocks).copy_(blocks)
    for rows, exact in ((1, True), (1, False), (5, False), (17, True)):
        x = torch.randn(rows, widths(name)[-1])
        assert torch.equal(*(QUANTIZED_LINEAR(x, each, None, name, exact) for each in (last, blocks)))


def test_callers_with_threads_of_their_own_get_one_threads_results():
    blocks, before = random_blocks("Q4_K", 1000, 1024), torch.get_num_threads()
    jobs = [(torch.randn(rows, 1024), blocks, None, "Q4_K", rows == 2) for rows in (1, 2, 3, 70)]

    def with_threads(threads, job):
        torch.set_num_threads(threads)
        return QUANTIZED_LINEAR(*job)

    try:
        expected = [with_threads(1, job) for job in jobs]
        with ThreadPoolExecutor(4) as pool:
            assert all(map(torch.equal, pool.map(with_threads, [3] * 8, jobs * 2), expected * 2))
    finally:
        torch.set_num_threads(before)


FORKS = """
import os, signal, torch
from potluck.weights.operations import QUANTIZED_LINEAR
torch.set_num_threads(2)
job = torch.randn(1, 1024), torch.randint(60, (1000, 576), dtype=torch.uint8), None, "Q4_K", False
expected = QUANTIZED_LINEAR(*job)
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(not torch.equal(QUANTIZED_LINEAR(*job), expected))
assert os.waitpid(child, 0)[1] == 0 and torch.equal(QUANTIZED_LINEAR(*job), expected)
"""


@pytest.mark.slow
def test_threads_work_on_both_sides_of_a_fork():
    subprocess.run([sys.executable, "-c", FORKS], check=True)


def test_without_the_library_the_references_run_after_one_warning(monkeypatch):
    def missing():
        raise Error("potluck was installed without its CPU kernel.")

    monkeypatch.setattr(cpu, "instruction_sets", missing)
    monkeypatch.setattr(
        operations, "has_cpu_kernels", functools.cache(operations.has_cpu_kernels.__wrapped__)
    )
    blocks = random_blocks("Q4_0", 4, 64)
    job = torch.randn(2, 64), blocks, None, "Q4_0", False
    with pytest.warns(UserWarning, match="without its CPU kernel") as caught:
        found = QUANTIZED_LINEAR(*job), DEQUANTIZE(blocks, "Q4_0", torch.float32)
    assert len(caught) == 1
    assert all(map(torch.equal, found, (linear(*job), dequantize(blocks, "Q4_0", torch.float32))))


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_plan_allows_for_what_a_call_holds(dtype, compiled, monkeypatch):
    for module in (operations, backend):
        monkeypatch.setattr(module, "has_cpu_kernels", lambda: compiled)
    monkeypatch.setattr(cpu, "_PANEL", 1 << 15)
    monkeypatch.setattr(operations, "_PIECE", 1 << 15)
    blocks = random_blocks("Q5_K", 200, 512)
    calls = [(DEQUANTIZE, blocks, "Q5_K", dtype)]
    for rows, exact in ((9, True), (300, True), (300, False)):
        calls.append(
            (QUANTIZED_LINEAR, torch.randn(rows, 1024, dtype=dtype)[:, ::2], blocks, None, "Q5_K", exact)
        )
    for target, *arguments in calls:
        y = target(*arguments)
        values = [Value("x", tuple(x.shape), x.dtype) if torch.is_tensor(x) else x for x in (*arguments, y)]
        op = Op(target, tuple(values[:-1]), {}, (values[-1],))
        planned = (
            backend.CpuBackend().lower(Split((op,), tuple(op.inputs), op.outputs)).private_bytes + y.nbytes
        )
        held = peak_bytes(functools.partial(target, *arguments), "cpu")
        assert held <= planned <= (1.25 if compiled else 4) * held
