"""The C kernels' own tests, with the kernels built for 64-bit Arm and run under qemu."""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from backends.vulkan.harness import needs
from optim import test_kernels as of_optimizer
from optim.conftest import Implementation, codes, dtype, seed  # noqa: F401
from weights import test_cpu_kernels as of_blocks

import potluck
from potluck.optim.kernels import cpu as optimizer
from potluck.optim.kernels.choice import cpu_kernel
from potluck.optim.work import COUNT, FIRST, GRAD, IS_FP32, PARAM, RULE, SECOND
from potluck.weights.kernels import cpu as blocks

pytestmark = pytest.mark.slow
SOURCE, COMPILER, BASE = Path(potluck.__file__).parent, "aarch64-linux-gnu-gcc", 1 << 36
FLAGS = "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"  # As in setup.py.
SETS = "portable", "NEON"


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    needs(all(map(shutil.which, (COMPILER, "qemu-aarch64"))), f"{COMPILER} and qemu", "POTLUCK_REQUIRE_ARM")

    @functools.cache
    def program(package, entry, instructions):
        """With one instruction set, since each takes many seconds to compile."""
        folder, path = SOURCE / package / "kernels/csrc", tmp_path_factory.mktemp("arm") / "run_job"
        sources = Path(__file__).with_name("run_job.c"), folder / "dispatch.c"
        linking = "-static", "-Wl,--unresolved-symbols=ignore-all", f"-DENTRY={entry}", "-o", path
        subprocess.run(
            [COMPILER, *FLAGS, *sources, folder / f"{instructions.lower()}.c", *linking], check=True
        )
        return path

    return program


@pytest.fixture(params=[pytest.param("portable", marks=pytest.mark.sweep), "NEON"])
def instructions(request):
    return request.param


class Image:
    """Copies of pieces of this process's memory, for a job in another."""

    def __init__(self):
        self.bytes, self.results = bytearray(), []

    def add(self, address, nbytes, result=False):
        self.bytes += bytes(-len(self.bytes) % 64)
        start = len(self.bytes)
        self.bytes += ctypes.string_at(int(address), int(nbytes)) if address else b""
        self.results += [(int(address), start, int(nbytes))] * bool(result and address)
        return BASE + start

    def run(self, program, job):
        path, offset = program.with_name("image"), self.add(ctypes.addressof(job), ctypes.sizeof(job)) - BASE
        path.write_bytes(self.bytes)
        subprocess.run(["qemu-aarch64", program, path, str(BASE), str(offset)], check=True)
        after = path.read_bytes()
        for address, start, nbytes in self.results:
            ctypes.memmove(address, after[start : start + nbytes], nbytes)


@pytest.fixture
def kernel(build, instructions, monkeypatch):
    program = build("optim", "potluck_adamw", instructions)

    def emulated(_, address, threads):
        job, image = optimizer._Job.from_buffer_copy(optimizer._Job.from_address(address)), Image()
        owners = (ctypes.c_int32 * job.tiles).from_address(job.owners)
        if not job.tiles:
            return
        table = (ctypes.c_int64 * 9 * (owners[-1] + 1)).from_address(job.rows)
        table, size = type(table).from_buffer_copy(table), 2 if job.dtype else 4
        for row in table:
            count = row[COUNT]
            state = (4 * count, 4 * count) if row[IS_FP32] else (count, 8 * -(-count // 128))
            for column, nbytes in zip((PARAM, GRAD, FIRST, SECOND), (size * count,) * 2 + state, strict=True):
                row[column] = image.add(row[column], nbytes, result=True)
        rules = ctypes.c_void_p.from_buffer(job, optimizer._Job.rules.offset)
        rules.value = image.add(rules.value, RULE.size * (1 + max(row[-2] for row in table)))
        job.rows = image.add(ctypes.addressof(table), ctypes.sizeof(table))
        job.owners = image.add(job.owners, ctypes.sizeof(owners))
        image.run(program, job)

    monkeypatch.setattr(optimizer, "instruction_sets", lambda: SETS)
    monkeypatch.setattr(optimizer, "on_torchs_threads", emulated)
    return Implementation(cpu_kernel(instructions), "cpu")


@pytest.fixture
def block_kernels(build, instructions, monkeypatch):
    program = build("weights", "potluck_work", instructions)

    def emulated(_, address, threads):
        job, image = (ctypes.c_int64 * 12).from_buffer_copy(ctypes.string_at(address, 96)), Image()
        task, _, form, weight, stride, outputs, columns, y, x, rows, rounded, _ = job
        row_bytes = list(blocks.FORMATS.values())[form].row_bytes(columns)
        job[3] = image.add(weight, stride * (outputs - 1) + row_bytes)
        job[7] = image.add(y, 4 * outputs * (columns if task == blocks._DEQUANTIZE else rows), result=True)
        job[8] = image.add(x, 4 * rows * columns)
        job[10] = image.add(rounded, blocks._rounded_bytes(rows, columns), result=True)
        image.run(program, job)

    monkeypatch.setattr(blocks, "instruction_sets", lambda: SETS[: SETS.index(instructions) + 1])
    monkeypatch.setattr(blocks, "on_torchs_threads", emulated)


@pytest.mark.parametrize(("processor", "sets"), [("cortex-a76", "portable,NEON"), ("cortex-a72", "portable")])
def test_dot_products_are_used_only_where_the_processor_has_them(build, processor, sets):
    command = ["qemu-aarch64", "-cpu", processor, build("weights", "potluck_work", "NEON")]
    assert subprocess.check_output(command, text=True).strip() == sets


def test_the_optimizer_equals_its_reference(kernel, dtype, codes):  # noqa: F811
    of_optimizer.test_a_kernel_equals_the_reference_at_every_size(kernel, dtype, codes)
    of_optimizer.test_a_bad_gradient_spoils_only_its_own_element(kernel, dtype, codes)


def test_the_optimizer_takes_extremes(kernel, codes):  # noqa: F811
    of_optimizer.test_zero_gradients_move_nothing(kernel, codes, 0.0)
    for scale in (1e-38, 1e37):
        of_optimizer.test_extreme_finite_gradients_leave_everything_finite(kernel, codes, scale)
    of_optimizer.test_a_zero_rate_keeps_every_16_bit_value(kernel, torch.float16)


@of_blocks.each_format
def test_blocks_unpack_and_multiply_as_their_references_do(block_kernels, name):
    of_blocks.test_any_bytes_unpack_to_the_references_very_numbers(name, None)
    of_blocks.test_the_largest_codes_and_inputs_overflow_no_sum(name, None)
    columns = of_blocks.widths(name)[-1]
    weight, x = of_blocks.random_blocks(name, 37, columns), torch.randn(7, columns)
    for exact, rows in ((True, 3), (False, 3), (False, 7)):
        expected = of_blocks.linear(x if exact else of_blocks.rounded(x), weight, None, name, True)
        of_blocks.assert_near(
            of_blocks.QUANTIZED_LINEAR(x[:rows], weight, None, name, exact), expected[:rows]
        )
