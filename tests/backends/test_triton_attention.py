"""Attention's Triton kernels beside their references: on a GPU, or else in Triton's interpreter."""

import itertools
import os
import random

import pytest
import torch
from triton_offline import compile_only, mend_interpreter, pass_in_the_interpreter

from potluck.backends.torch import cuda_attention
from potluck.ir import attention as plain
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGE, PAGED_ATTENTION
from potluck.ir.ops import Op, Value

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (not INTERPRETED)  # It has no bf16.
runs_kernels = (lambda test: test) if INTERPRETED else pytest.mark.gpu


@pytest.fixture
def kernels(monkeypatch):
    """The forward, backward and paged operations."""
    if not INTERPRETED:
        return ATTENTION, ATTENTION_BACKWARD, PAGED_ATTENTION
    from potluck.backends.torch.triton import attention as launch

    mend_interpreter(monkeypatch)
    return launch.attention, launch.attention_backward, launch.paged_attention


def spans_of(kind, batch, queries, keys):
    ends = torch.arange(keys - queries, keys).expand(batch, -1) + 1
    if kind == "causal":
        return torch.stack([ends * 0, ends], -1)[:1].int()
    if kind == "window":
        return torch.stack([ends - 80, ends], -1).int()
    if kind == "any":  # In no order, with empty ones, and past both ends.
        return torch.randint(-9, keys + 9, (batch, queries, 2), dtype=torch.int32)
    return None


def mask_of(kind, batch, heads, queries, keys, dtype):
    if kind == "padding":  # The last batch has no keys at all.
        return torch.arange(keys) < torch.linspace(keys - 3, 0, batch).view(-1, 1, 1, 1)
    if kind == "matrix":
        return torch.rand(batch, 1, queries, keys) < 0.7
    if kind == "bias":
        bias = torch.randn(1, heads, queries, keys, dtype=dtype)
        return bias.masked_fill(bias > 1, torch.finfo(dtype).min).masked_fill(bias < -1, -torch.inf)
    return None


# Batch, heads, key-value heads, queries, keys, depth, value depth, spans, mask, soft cap, dropout.
DENSE = {
    "plain": (1, 1, 1, 37, 70, 64, 64, None, None, 0.0, 0.0),
    "causal, dropout": (2, 2, 1, 70, 70, 64, 64, "causal", None, 0.0, 0.1),
    "window, cap": (1, 3, 1, 40, 200, 24, 40, "window", None, 3.0, 0.0),
    "padding, dropout": (2, 2, 2, 20, 48, 32, 32, None, "padding", 0.0, 0.5),
    "any spans, bias": (2, 2, 1, 19, 75, 7, 7, "any", "bias", 0.0, 0.0),
    "deep, matrix": (1, 1, 1, 33, 33, 256, 256, "causal", "matrix", 50.0, 0.25),
}


def dense_case(name, dtype, device, longer=0):
    batch, heads, shared, queries, keys, depth, value_depth, spans, mask, softcap, dropout = DENSE[name]
    queries, keys = queries + longer, keys + longer
    torch.manual_seed(0)
    tensors = [
        torch.randn(batch, queries, heads, depth, dtype=dtype).transpose(1, 2),
        torch.randn(batch, shared, keys, depth, dtype=dtype),
        torch.randn(batch, shared, value_depth, keys, dtype=dtype).mT,
        mask_of(mask, batch, heads, queries, keys, dtype),
        spans_of(spans, batch, queries, keys),
    ]
    seeds = torch.randint(-(2**63), 2**63 - 1, (batch,), device=device)
    return *(x if x is None else x.to(device) for x in tensors), depth**-0.5, softcap, seeds, dropout


# Heads, key-value heads, depth, value depth, soft cap, and each row's spans.
PAGED = {
    "decoding": (4, 2, 64, 64, 0.0, [[(0, 1)], [(0, 0)], [(0, 64)], [(0, 700)], [(130, 450)]]),
    "decoding, many heads": (18, 1, 40, 24, 2.0, [[(3, 300)], [(70, 71)]]),
    "prompt": (4, 1, 64, 64, 0.0, [[(0, n + i) for i in range(16)] for n in (1, 150)] + [[(0, 0)] * 16]),
    "prompt, gaps": (2, 2, 80, 80, 5.0, [[(5, 9), (0, 0), (20, 22), (140, 200)], [(9, 190)] * 3 + [(0, 0)]]),
}


def paged_case(name, dtype, device, longer=0):
    """Every slot that its row does not see holds NaN."""
    heads, shared, depth, value_depth, softcap, rows = PAGED[name]
    torch.manual_seed(0)
    spans, width = torch.tensor(rows + rows[:1] * longer, dtype=torch.int32), 12 + longer
    pages = torch.randperm(len(spans) * width, dtype=torch.int32).view(-1, width)
    caches = [torch.full((1, shared, pages.numel() * PAGE, n), torch.nan) for n in (depth, value_depth)]
    for table, row in zip(pages, spans.tolist(), strict=True):
        seen = torch.tensor(sorted({p for span in row for p in range(*span)}), dtype=torch.int64)
        for cache in caches:
            slots = table[seen // PAGE] * PAGE + seen % PAGE
            cache[:, :, slots] = torch.randn_like(cache[:, :, slots])
    query = torch.randn(1, spans.numel() // 2, heads, depth).transpose(1, 2)
    floats = (x.to(device, dtype) for x in (query, *caches))
    return *floats, pages.to(device), spans.flatten(0, 1).to(device), depth**-0.5, softcap


def in_fp64(arguments):
    return [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]


def assert_near(found, exact, dtype):
    for ours, theirs in zip(found, exact, strict=True):
        largest = theirs.nan_to_num(neginf=0).abs().max().item()
        tolerance = (3e-6 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps) * largest
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=tolerance)


@runs_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", DENSE)
def test_attention_and_its_gradients_are_the_references(kernels, name, dtype):
    forward, backward, _ = kernels
    operands = dense_case(name, dtype, DEVICE)
    found, exact = forward(*operands), plain.attention(*in_fp64(operands))
    assert_near(found, exact, dtype)
    grad = torch.randn_like(found[0])
    expected = plain.attention_backward(grad.double(), *exact, *in_fp64(operands))
    assert_near(backward(grad, *found, *operands), expected, dtype)


@runs_kernels
@pytest.mark.parametrize("dropout", [1e-9, 0.1, 0.9, 1.0])
def test_dropout_drops_the_very_weights_that_the_reference_does(kernels, dropout):
    zeros, identity = torch.zeros(2, 2, 64, 64, device=DEVICE), torch.eye(64, device=DEVICE)
    seeds = torch.tensor([-(2**63) + 12345, 2**62 + 2**31 + 7], device=DEVICE)
    operands = zeros, zeros, identity.expand_as(zeros), None, None, 1.0, 0.0, seeds, dropout
    assert torch.equal(kernels[0](*operands)[0] == 0, plain.attention(*operands)[0] == 0)


@runs_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PAGED)
def test_paged_attention_is_the_references(kernels, name, dtype):
    operands = paged_case(name, dtype, DEVICE)
    found = kernels[2](*operands)
    assert_near([found], [plain.paged_attention(*in_fp64(operands))], dtype)
    assert torch.equal(kernels[2](*operands), found), "The first call left something behind."


@runs_kernels
@pytest.mark.parametrize("seed", range(6))
def test_any_spans_in_pages(kernels, monkeypatch, seed):
    draw = random.Random(seed)
    length = draw.choice([1, 1, 3, 32])
    rows = [[sorted(draw.choices(range(12 * PAGE + 1), k=2)) for _ in range(length)] for _ in range(2)]
    monkeypatch.setitem(PAGED, "drawn", (3, 1, 16, 16, 0.0, rows))
    operands = paged_case("drawn", torch.float32, DEVICE)
    assert_near([kernels[2](*operands)], [plain.paged_attention(*in_fp64(operands))], torch.float32)


@pytest.mark.slow
def test_the_kernels_pass_those_tests_in_the_interpreter():
    chosen = "(its_gradients or dropout_drops or paged_attention or any_spans)"
    chosen += " and (not float16 or causal or gaps or many)"
    pass_in_the_interpreter(__file__, chosen)


def launch_all(monkeypatch, target, shared_kib, name, dtype, lengths=(0,)):
    """The kernels that a case compiles on a card with so much shared memory."""
    from potluck.backends.torch.triton import attention as launch

    built = compile_only(monkeypatch, target)
    card = launch.Card(shared_kib << 10, target[0] == "cuda" and target[1] >= 80)
    monkeypatch.setattr(launch, "_card", lambda _: card)
    for longer in lengths:
        if name in PAGED:
            launch.paged_attention(*paged_case(name, dtype, "cpu", longer))
        else:
            operands = dense_case(name, dtype, "cpu", longer)
            result, normalizer = launch.attention(*operands)
            launch.attention_backward(result, result, normalizer, *operands)
    return built


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"), [("decoding, many heads", 1), ("prompt", 1), ("any spans, bias", 3)]
)
def test_other_lengths_compile_nothing_more(monkeypatch, name, count):
    built = launch_all(monkeypatch, ("cuda", 90, 32), 227, name, torch.bfloat16, lengths=(0, 4, 5, 13, 40))
    assert len({kernel.hash for kernel in built}) == count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "name", "dtype"),
    [
        (("cuda", 75, 32), "deep, matrix", torch.float32),
        (("hip", "gfx942", 64), "deep, matrix", torch.float16),
        (("hip", "gfx1100", 32), "decoding", torch.bfloat16),
    ],
    ids=str,
)
def test_tiles_fit_cards_with_little_shared_memory(monkeypatch, target, name, dtype):
    assert (
        max(kernel.metadata.shared for kernel in launch_all(monkeypatch, target, 64, name, dtype)) <= 64 << 10
    )


def op_of(target, arguments):
    values = [Value("", tuple(x.shape), x.dtype) if torch.is_tensor(x) else x for x in arguments]
    return Op(target, tuple(values), {}, ())


def cpu_workspace(function, arguments):
    """The most that torch's allocator held during a call, less the results."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        results = function(*arguments)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes)) - sum(x.nbytes for x in results)


@pytest.mark.parametrize("name", [*DENSE, *PAGED])
def test_without_triton_the_plan_counts_the_references_memory(monkeypatch, name):
    monkeypatch.setattr(cuda_attention, "has_triton", lambda _: False)
    monkeypatch.setattr(cuda_attention, "_PLAIN_BYTES", 4 << 20)
    if name in PAGED:
        calls = [
            (PAGED_ATTENTION, cuda_attention.plain_paged_attention, paged_case(name, torch.float16, "cpu"))
        ]
    else:
        operands = dense_case(name, torch.float16, "cpu", longer=200)
        result, normalizer = ATTENTION(*operands)
        calls = [(ATTENTION, ATTENTION, operands)]
        calls += [(ATTENTION_BACKWARD, ATTENTION_BACKWARD, (result, result, normalizer, *operands))]
    for target, function, arguments in calls:
        planned = cuda_attention.workspace_bytes(op_of(target, arguments), torch.device("cuda"))
        assert 0 < cpu_workspace(function, arguments) <= planned


@pytest.mark.gpu
def test_the_plan_counts_the_kernels_memory():
    dense = dense_case("deep, matrix", torch.float16, "cuda", longer=500)
    result, normalizer = ATTENTION(*dense)
    dense = [x.contiguous() if torch.is_tensor(x) else x for x in (result, result, normalizer, *dense)]
    for target, arguments in [
        (ATTENTION_BACKWARD, dense),
        (PAGED_ATTENTION, paged_case("decoding", torch.float16, "cuda")),
    ]:
        results = target(*arguments)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated() + sum(x.nbytes for x in results)
        target(*arguments)
        planned = cuda_attention.workspace_bytes(op_of(target, arguments), torch.device("cuda", 0))
        assert (
            planned / 3 <= torch.cuda.max_memory_allocated() - held <= planned + 4096
        )  # Blocks are rounded up.
        del results


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_spans_of_each_replay():
    operands = paged_case("decoding", torch.float16, "cuda")
    spans, final = operands[4], operands[4].clone()
    spans.zero_()
    PAGED_ATTENTION(*operands)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = PAGED_ATTENTION(*operands)
    spans.copy_(final)
    for _ in range(2):
        graph.replay()
        assert_near([result], [plain.paged_attention(*in_fp64(operands))], torch.float16)


@pytest.mark.gpu
def test_what_has_no_kernel_runs_plainly_and_says_so():
    operands = dense_case("plain", torch.float64, "cuda")
    with pytest.warns(UserWarning, match="Attention on cuda:0 is slower"):
        torch.testing.assert_close(ATTENTION(*operands), plain.attention(*operands))


@pytest.mark.parametrize("name", PAGED)
def test_without_triton_a_few_rows_at_a_time_give_the_same(monkeypatch, name):
    monkeypatch.setattr(cuda_attention, "_PLAIN_BYTES", 4 << 20)
    operands = paged_case(name, torch.float32, "cpu")
    torch.testing.assert_close(cuda_attention.plain_paged_attention(*operands), PAGED_ATTENTION(*operands))
