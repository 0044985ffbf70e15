"""Any thread records a worker's runs, and torch reserves no more than the largest of them plans."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F

from potluck.backends.torch.cuda_graphs import Pool, Recording, segment_bytes

pytestmark = pytest.mark.gpu
MIB = 1 << 20
WORKSPACES = 72 * MIB  # cuBLAS's, and the segments of small tensors.


@pytest.fixture
def pool():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        yield (pool := Pool(stream))
        stream.synchronize()
        pool.close()


def growing(pool, mib, total):
    """No tensor fits in a segment that was made for an earlier one."""

    def launch():
        square = torch.ones(64, 64, device="cuda")
        total.add_(torch.addmm(square[0], square @ square, square)[0, 0])
        for size in range(mib // 2, segment_bytes(mib * MIB) // MIB, 16):
            total.add_(torch.ones(size * MIB, dtype=torch.uint8, device="cuda")[-1])

    return Recording(pool, launch, mib * MIB)


def reserved_now():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


def test_plain_and_recorded_runs_of_several_shapes_keep_to_the_largest_plan(pool):
    total, before, recordings, expected = torch.zeros((), device="cuda"), reserved_now(), [], 0
    for mib in (512, 768, 640):
        recordings.append((mib, growing(pool, mib, total)))
        for size, recording in recordings * 3:
            recording()
            expected += 64 * 64 + 1 + len(range(size // 2, segment_bytes(size * MIB) // MIB, 16))
        largest = max(size for size, _ in recordings) * MIB
        assert torch.cuda.max_memory_reserved() - before <= largest + WORKSPACES
    assert len(pool.graphs) == 3
    assert total.item() == expected


def test_closing_the_largest_shape_gives_its_memory_back(pool):
    total, before = torch.zeros((), device="cuda"), reserved_now()
    small, large = growing(pool, 512, total), growing(pool, 1024, total)
    for recording in (small, large) * 2:
        recording()
    pool.stream.synchronize()
    large.close()
    small()
    assert len(pool.graphs) == 1
    assert reserved_now() - before <= 512 * MIB + WORKSPACES


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x @ x,
        lambda x: F.linear(x, x[0, 0], x[0, 0, 0]),
        lambda x: F.conv2d(x, x[..., :3, :3]),
        lambda x: F.scaled_dot_product_attention(x, x, x),
    ],
    ids=["matmul", "linear", "convolution", "attention"],
)
@pytest.mark.filterwarnings("error:A split on")
def test_a_new_thread_records_what_another_ran_first(pool, operation):
    """Each thread has its own handles of NVIDIA's libraries, and a new one may inherit an ended one's."""
    x = torch.randn(8, 8, 64, 64, device="cuda", dtype=torch.float16)
    expected = operation(x)
    result = torch.zeros_like(expected)

    def run_twice(recording):
        with torch.cuda.stream(pool.stream):
            recording()
            result.zero_()
            recording()

    with ExitStack() as living:
        for count in range(1, 9):
            recording = Recording(pool, lambda: result.copy_(operation(x)), MIB)
            recording()
            living.enter_context(ThreadPoolExecutor(1)).submit(run_twice, recording).result()
            assert len(pool.graphs) == count
            torch.testing.assert_close(result, expected)
