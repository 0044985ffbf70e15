"""A mask becomes spans and padding only where that is what it says, for any inputs."""

import math
import random

import pytest
import torch
from backends.vulkan.conftest import driver, no_validation_message  # noqa: F401
from compiler.test_attention import FUSED, GROUPED, Spelled, language_model, run
from inference.tiny_models import text
from torch.nn import functional

from potluck.backends.torch import cpu_attention
from potluck.backends.torch.cpu import CpuBackend
from potluck.ir.attention import ATTENTION, attention

LENGTH = 11


def documents(positions):
    return (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)


def at_keys(x):
    return x[:, None, None, :]


def at_queries(x):
    return x[:, None, :, None]


def ones(k):
    return torch.ones(len(k), len(k))


# Each takes the queries' places as a column, the keys' as a row, and small random integers [batch, length].
STRUCTURED = {
    "causal": lambda q, k, x: k <= q,
    "strictly causal": lambda q, k, x: ~(k >= q),
    "sliding": lambda q, k, x: (q >= k) & (q - k < 3),
    "two-sided": lambda q, k, x: (q - k).abs() <= 2,
    "not outside": lambda q, k, x: ~((k > q + 1) | (k + 4 < q)),
    "chunked": lambda q, k, x: (k - at_keys(x[:, :1])) // 4 == (q - at_keys(x[:, :1])) // 4,
    "lengths": lambda q, k, x: k < 4 * at_queries(x) - 1,
    "no limit": lambda q, k, x: k <= torch.where(at_queries(x) > 0, 2**63 - 1, 3),
    "holes": lambda q, k, x: (k <= q) & at_keys(x > 0),
    "padded queries": lambda q, k, x: at_queries(x > 0) & at_keys(x > 0),
    "triangles": lambda q, k, x: ones(k).tril(1).triu(-3).bool(),
    "zeros of a triangle": lambda q, k, x: ones(k).triu(2) == 0,
    "documents": lambda q, k, x: at_keys(documents(x)) == at_queries(documents(x)),
    "later documents": lambda q, k, x: at_keys((x > 1).cumsum(1)) > at_queries(x),
    "positions in documents": lambda q, k, x: (
        (at_keys(x) <= at_queries(x)) & (at_keys(documents(x)) == at_queries(documents(x)))
    ),
}
UNSTRUCTURED = {
    "equal ids": lambda q, k, x: at_keys(x) == at_queries(x),
    "positions alone": lambda q, k, x: at_keys(x) <= at_queries(x),
    "another's documents": lambda q, k, x: (
        (at_keys(x) <= at_queries(x)) & (at_keys(documents(2 * x)) == at_queries(documents(2 * x)))
    ),
    "signed sums": lambda q, k, x: at_keys((x - 1).cumsum(1)) == at_queries((x - 1).cumsum(1)),
    "sinks": lambda q, k, x: (k < 2) | (k == q),
    "dilated": lambda q, k, x: (q - k) % 2 == 0,
    "not itself": lambda q, k, x: k != q,
    "far": lambda q, k, x: (q - k).abs() > 2,
    "fraction": lambda q, k, x: k - q < 0.5,
    "shuffled": lambda q, k, x: k.flip(0) <= q,
}
MASKS = STRUCTURED | UNSTRUCTURED


def masked(masks, fill=None):
    def function(query, key, value, x):
        places = torch.arange(query.shape[2])
        seen = True
        for mask in masks:
            seen = mask(places[:, None], places, x) & seen
        if fill is None:
            return functional.scaled_dot_product_attention(query, key, value, seen)
        return (query @ key.mT + torch.where(seen, 0.0, fill)).softmax(-1) @ value

    return Spelled(function)


def inputs(seed):
    torch.manual_seed(seed)
    return *torch.randn(3, 5, 2, LENGTH, 4), torch.randint(3, (5, LENGTH))


def is_square(ops, length=LENGTH):
    return any(value.shape.count(length) > 1 for op in ops for value in op.outputs)


@pytest.mark.parametrize("name", MASKS)
def test_only_a_mask_that_is_proved_to_be_spans_becomes_them(name):
    assert is_square(run(masked([MASKS[name]]), *inputs(0))) == (name in UNSTRUCTURED)


@pytest.mark.parametrize(
    ("seed", "device"),
    [
        *((seed, "cpu") for seed in range(4)),
        pytest.param(0, "vulkan:0", marks=pytest.mark.slow),
        pytest.param(0, "cuda:0", marks=pytest.mark.gpu),
    ],
)
def test_masks_combine_and_a_query_that_sees_nothing_gets_what_the_model_gives(seed, device, request):
    if device == "vulkan:0":
        request.getfixturevalue("driver")
    names = ["positions in documents", *random.Random(seed).sample(sorted(STRUCTURED), 2)][seed % 2 :]
    fill = torch.finfo(torch.float32).min if seed < 3 else None
    ops = run(masked([STRUCTURED[name] for name in names], fill), *inputs(seed), device=device)
    assert not is_square(ops)


def test_a_mask_stays_whole_for_a_backend_that_has_no_kernel_for_spans(monkeypatch):
    monkeypatch.setattr(CpuBackend, "reads_spans", lambda self, op: False)
    assert not any(op.target is ATTENTION for op in run(masked([STRUCTURED["holes"]]), *inputs(0)))


@pytest.mark.parametrize(
    ("mask", "causal"),
    [(lambda q, k, x: (k <= q) & (q - k < LENGTH), True), (lambda q, k, x: q - k < LENGTH, False)],
)
def test_a_mask_that_is_plain_at_this_length_keeps_torchs_fastest_kernel(mask, causal):
    (op,) = run(masked([mask]), *inputs(0))
    assert (op.arguments["attn_mask"], op.arguments["is_causal"]) == (None, causal)


def packed(length=LENGTH):
    positions = [[*range(4), *range(length - 4)], [*range(2, length), 0, 5], [*range(length)]]
    return {"input_ids": text(3, length)["input_ids"], "position_ids": torch.tensor(positions)}


@pytest.mark.slow
@pytest.mark.parametrize("batch", [text(3, LENGTH), packed()], ids=["padded", "packed"])
@pytest.mark.parametrize(
    ("family", "implementation", "options"),
    [
        ("mistral", "sdpa", {"sliding_window": 3, **GROUPED}),
        (
            "llama4_text",
            "sdpa",
            {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 8, **GROUPED},
        ),
        ("gemma2", "eager", {}),
    ],
)
def test_a_language_model_stores_nothing_of_length_squared(family, implementation, options, batch):
    ops = run(language_model(family, implementation, **options), **batch)
    assert [op.target for op in ops if op.target in FUSED] == [ATTENTION] * 2 and not is_square(ops)


@pytest.mark.parametrize("seed", range(12))
def test_the_cpus_kernel_equals_the_reference(seed, monkeypatch):
    monkeypatch.setattr(cpu_attention, "RUN", 3)
    torch.manual_seed(seed)
    query, key, value = torch.randn(2, 4, 8, 5), torch.randn(2, 2, 9, 5), torch.randn(2, 2, 9, 6)
    spans = torch.randint(10, (1 + seed % 2, 8, 2), dtype=torch.int32).sort(-1).values if seed else None
    bias = torch.randn(2, 1, 8, 9)
    mask = [None, bias[:, :, :1] > 0, bias.masked_fill(bias < 0, -math.inf)][seed % 3]
    arguments = (query, key, value, mask, spans, 0.7, 1.5 * (seed // 6))
    torch.testing.assert_close(cpu_attention.attention(*arguments)[0], attention(*arguments, None, 0.0)[0])
