"""potluck's attention operations on Vulkan, against their references."""

import dataclasses
import itertools
import random
import shutil

import pytest
import torch
from backends.vulkan.harness import assert_matches, compare, execute, marked, needs, rand, record, shaders
from backends.vulkan.test_limits import DEVICES, shared_bytes

from potluck.backends.vulkan.compiler import lowering
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGE, PAGED_ATTENTION

slow = pytest.mark.slow
# What to pretend of the device, for each shader. Without `software`, lavapipe gets a GPU's tiles.
PLAIN, PACKED = {"cooperative": None, "fp16_arithmetic": False}, {"cooperative": None}
VARIANTS = {"attention": PLAIN, "attention_packed": PACKED, "attention_cooperative": {}}


def limits_for(vulkan, shader):
    has = {
        "attention_packed": vulkan.limits.fp16_arithmetic,
        "attention_cooperative": vulkan.limits.cooperative,
    }
    if not has.get(shader, True):
        pytest.skip(f"this device cannot run {shader}")
    return VARIANTS[shader]


def heads_of(batch, heads, rows, depth, dtype, seed):
    """As a projection leaves them: transposing gives [batch, heads, rows, depth]."""
    return rand(batch, rows, heads, depth, dtype=dtype, seed=seed)


def paged_inputs(spans, heads, shared, depth, value_depth, dtype):
    """`spans` is [rows, tokens, 2]. Pages are shuffled, and every slot that no token sees holds NaN."""
    spans = torch.tensor(spans, dtype=torch.int32)
    rows, width = len(spans), int(spans.max()) // PAGE + 3
    pages = torch.randperm(rows * width, generator=torch.Generator().manual_seed(0)).view(rows, width)
    seen = torch.zeros(rows * width * PAGE, dtype=torch.bool)
    for table, row in zip(pages, spans.tolist(), strict=True):
        for first, end in row:
            positions = torch.arange(first, max(first, end))
            seen[table[positions // PAGE] * PAGE + positions % PAGE] = True
    keys, values = (
        rand(1, shared, len(seen), size, dtype=dtype, seed=seed).masked_fill(~seen[:, None], torch.nan)
        for seed, size in enumerate([depth, value_depth], 1)
    )
    query = heads_of(1, heads, spans[..., 0].numel(), depth, dtype, 0)
    query[0, (spans[..., 0] >= spans[..., 1]).flatten()] = torch.nan
    return query, keys, values, pages.int(), spans.flatten(0, 1)


def paged(query, *rest, softcap=0.0):
    result = PAGED_ATTENTION(query.transpose(1, 2), *rest, query.shape[-1] ** -0.5, softcap)
    return result.transpose(1, 2).flatten(2)


DECODING = {  # Heads, key heads, depth, value depth, dtype.
    "odd": (3, 1, 10, 7, torch.float32),
    "usual": (8, 2, 64, 64, torch.float16),
    "many heads to a key": (11, 1, 16, 24, torch.bfloat16),
}


@pytest.mark.parametrize("case", ["odd", *(pytest.param(case, marks=slow) for case in list(DECODING)[1:])])
def test_decoding_reads_only_its_span_whether_short_or_in_parts(vulkan, case):
    spans = [[(0, 1)], [(0, 0)], [(3, 70)], [(0, 257)], [(130, 900)], [(9, 2)]]
    lowered = compare(vulkan, paged, *paged_inputs(spans, *DECODING[case]))
    assert shaders(lowered) == ["elementwise", "attention_decoding"]


@slow
def test_decoding_with_a_gpus_workgroups_and_a_soft_cap(vulkan):
    inputs = paged_inputs([[(0, 40)], [(5, 1100)]], *DECODING["usual"])
    compare(vulkan, lambda *inputs: paged(*inputs, softcap=2.0), *inputs, software=False)


def prompt_rows(tokens):
    causal = [(0, 70 + i) for i in range(tokens)]
    sliding = [(100 + i, 141 + i) for i in range(tokens)]
    padded = [(0, 1 + i) if i < 5 else (0, 0) for i in range(tokens)]
    with_gaps = [(i * 9, i * 9 + 2) if i < 6 else (200, 203) for i in range(tokens)]
    return [causal, sliding, padded, [(0, 0)] * tokens, with_gaps]


@pytest.mark.parametrize("shader", VARIANTS)
def test_prompts_take_nothing_from_slots_that_they_do_not_see(vulkan, shader):
    inputs = paged_inputs(prompt_rows(16), 6, 2, 32, 32, torch.float16)
    assert shaders(compare(vulkan, paged, *inputs, **limits_for(vulkan, shader))) == [shader]


@slow
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_page_outside_the_cache_is_an_index_error(vulkan, tokens):
    *inputs, pages, spans = paged_inputs([[(0, 80)] * tokens], 6, 2, 32, 32, torch.float16)
    lowered = vulkan.lower(record(paged, [*inputs, pages, spans], vulkan.limits)[0])
    pages[0, 1] = 1 << 20
    with pytest.raises(IndexError):
        execute(vulkan, lowered, [*inputs, pages, spans])


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int = 2
    heads: int = 4
    shared: int = 2
    queries: int = 37
    keys: int = 75
    depth: int = 16
    value_depth: int = 16
    spans: str = ""
    mask: str = ""
    softcap: float = 0.0
    dropout: float = 0.0

    def spans_tensor(self):
        ends = torch.arange(self.queries) + 1 + self.keys - self.queries
        if self.spans == "random":
            return rand(self.batch, self.queries, 2, dtype=torch.int32) * self.keys // 60 + self.keys // 2
        first = {"causal": ends * 0, "sliding": ends - 9, "packed": (ends - 1) // 29 * 29}[self.spans]
        return torch.stack([first, ends], 1)[None].int()

    def mask_tensor(self, dtype):
        if self.mask in ("padding", "added padding"):
            places, rows = torch.arange(self.keys), torch.arange(self.batch)[:, None]
            seen = ((places >= rows * self.keys * 3 // 5) & (places < self.keys - 3))[:, None, None]
            return seen if self.mask == "padding" else torch.where(seen, 0, -torch.inf).to(dtype)
        if self.mask == "holes":
            return rand(self.batch, 1, 1, self.keys) > -1
        if self.mask == "bias":
            return rand(1, self.heads, self.queries, self.keys, dtype=dtype)
        return rand(self.batch, 1, self.queries, self.keys) > 0.5

    def check(self, vulkan, dtype, sizes=(1, 1, 1, 1), **limits):
        """Compare with the reference in float64. `sizes` scale the queries, keys, values and gradient."""
        shapes = [
            (self.heads, self.queries, self.depth),
            (self.shared, self.keys, self.depth),
            (self.shared, self.keys, self.value_depth),
            (self.heads, self.queries, self.value_depth),
        ]
        inputs = [
            (heads_of(self.batch, *shape, torch.float32, seed) * size).to(dtype)
            for seed, (shape, size) in enumerate(zip(shapes, sizes, strict=True))
        ]
        nothing = torch.zeros(1)
        inputs += [self.mask_tensor(dtype) if self.mask else nothing]
        inputs += [
            self.spans_tensor() if self.spans else nothing.clone(),
            rand(self.batch, dtype=torch.int64) << 29,
        ]
        scale = self.depth**-0.5 / (sizes[0] * sizes[1])

        def function(*inputs):
            *tensors, grad = (x.transpose(1, 2) for x in inputs[:4])
            mask, spans = inputs[4] if self.mask else None, inputs[5] if self.spans else None
            operands = (*tensors, mask, spans, scale, self.softcap, inputs[6], self.dropout)
            result, normalizer = ATTENTION(*operands)
            return result, normalizer, *ATTENTION_BACKWARD(grad, result, normalizer, *operands)

        limits = dataclasses.replace(vulkan.limits, **limits)
        lowered = lowering.lower(record(function, inputs, limits)[0], limits)
        exact = function(*(x.double() if x.is_floating_point() else x for x in inputs))
        tolerance = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1.6e-2}[dtype]
        first, second = (execute(vulkan, lowered, inputs) for _ in range(2))
        for actual, again, expected in zip(first, second, exact, strict=False):
            assert_matches(actual.double(), expected, tolerance)
            assert torch.equal(actual, again)
        return lowered


CASES = {
    "causal": Case(spans="causal"),
    "everything": Case(depth=20, value_depth=7, spans="random", mask="bias", softcap=1.5, dropout=0.3),
    "padded": Case(shared=4, spans="packed", mask="padding"),
}


@slow
@pytest.mark.parametrize("shader", VARIANTS)
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(vulkan, shader, case):
    dtype = torch.float32 if shader == "attention" else torch.float16
    assert shaders(CASES[case].check(vulkan, dtype, **limits_for(vulkan, shader))).count(shader) == 4


@slow
@pytest.mark.parametrize("shader", list(VARIANTS)[1:])
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, (1e9, 1e-12, 1e7, 1e-20)),
        (torch.float16, (300, 300, 100, 1000)),
        (torch.float16, (1, 1, 0.1, 0.01)),
    ],
)
def test_products_in_fp16_neither_overflow_nor_vanish(vulkan, shader, dtype, sizes):
    CASES["causal"].check(vulkan, dtype, sizes, **limits_for(vulkan, shader))


def random_case(rng):
    shared, depth = rng.choice([1, 2]), rng.choice([5, 16, 64, 80, 96, 128, 256])
    return Case(
        rng.choice([1, 3]),
        shared * rng.choice([1, 3, 4]),
        shared,
        rng.choice([1, 2, 65, 200]),
        rng.choice([9, 130, 600]),
        depth,
        rng.choice([depth, depth, 40]),
        rng.choice(["", "causal", "sliding", "packed", "random"]),
        rng.choice(["", "", "padding", "added padding", "holes", "bias", "boolean"]),
        rng.choice([0.0, 0.0, 3.0]),
        rng.choice([0.0, 0.0, 0.2]),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("shader", VARIANTS)
@pytest.mark.parametrize("seed", range(12))
def test_random_cases(vulkan, shader, seed):
    rng = random.Random(f"{shader} {seed}")
    dtype = rng.choice([torch.float16, torch.bfloat16, *[torch.float32] * 2 * (shader == "attention")])
    random_case(rng).check(vulkan, dtype, **limits_for(vulkan, shader))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_random_steps_over_a_paged_cache(vulkan, seed):
    rng = random.Random(seed)
    tokens, window = rng.choice([1, 1, 1, 16, 32, 64]), rng.choice([100, 5000, 5000])
    starts = [rng.choice([0, 63, 500, rng.randrange(3000)]) for _ in range(rng.choice([1, 3, 20]))]
    spans = [[(max(end - window, 0), end) for end in range(at + 1, at + 1 + tokens)] for at in starts]
    shared, depth = rng.choice([1, 2]), rng.choice([64, 80, 128, 256])
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    inputs = paged_inputs(spans, shared * rng.choice([1, 4, 7, 12]), shared, depth, depth, dtype)
    compare(vulkan, paged, *inputs, mark=marked)


def causal_step(query, key, grad, spans):
    operands = (query, key, key, None, spans, 0.1, 0.0, None, 0.0)
    result, normalizer = ATTENTION(*operands)
    return result, *ATTENTION_BACKWARD(grad, result, normalizer, *operands)


def step_inputs(batch, length, depth=64, dtype=torch.float16):
    shapes = [(batch, heads, length, depth) for heads in (8, 2, 8)]
    spans = torch.empty(1, length, 2, dtype=torch.int32, device="meta")
    return [*(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes), spans]


def engine_inputs(rows, tokens, pages, depth=64, dtype=torch.float16):
    shapes = [(1, rows * tokens, 16, depth), (1, 2, pages * PAGE, depth), (1, 2, pages * PAGE, depth)]
    tables = [(rows, pages), (rows * tokens, 2)]
    return [
        *(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes),
        *(torch.empty(shape, dtype=torch.int32, device="meta") for shape in tables),
    ]


def lower(function, inputs, limits, other=None):
    """With the sizes that differ in the `other` inputs as `Varying`."""
    split = record(function, inputs, limits)[0]
    return lowering.lower(marked(split, record(function, other, limits)[0]) if other else split, limits)


def kernels(lowered):
    return {dispatch.kernel for level in lowered.code.levels for dispatch in level}


def test_memory_is_linear_in_the_length():
    short, long = (
        sum(each.nbytes for each in lower(causal_step, step_inputs(1, length), Limits()).temporaries)
        for length in (2048, 16384)
    )
    assert long == 8 * short


@pytest.mark.parametrize(
    ("function", "inputs", "shapes"),
    [
        (causal_step, step_inputs, [(7, 1001), (2, 40), (3, 128), (9, 4096)]),
        (paged, engine_inputs, [(7, 1, 101), (2, 1, 4), (3, 1, 64), (64, 1, 2048)]),
        (paged, engine_inputs, [(7, 48, 101), (2, 16, 4), (3, 32, 64), (128, 64, 2048)]),
    ],
)
def test_new_lengths_batches_and_caches_need_no_new_kernel(function, inputs, shapes):
    other, *others = (inputs(*shape) for shape in shapes)
    first, *later = (kernels(lower(function, each, DEVICES["NVIDIA"], other)) for each in others)
    assert later == [first] * len(later)


@slow
@pytest.mark.parametrize("name", DEVICES)
def test_heads_of_any_width_keep_within_a_devices_limits(name):
    needs(shutil.which("spirv-dis"), "spirv-dis")
    found = set()
    for depth, dtype in itertools.product([3, 64, 80, 128, 256, 512], [torch.float32, torch.bfloat16]):
        for cooperative in {DEVICES[name].cooperative, None}:
            limits = dataclasses.replace(DEVICES[name], cooperative=cooperative, fp16_arithmetic=True)
            found |= kernels(lower(causal_step, step_inputs(1, 100, depth, dtype), limits))
        found |= kernels(lower(paged, engine_inputs(1, 1, 40, depth, dtype), limits))
    for kernel in found:
        assert kernel.threads <= limits.threads and kernel.threads % limits.subgroup == 0
        assert shared_bytes(kernel, limits.subgroup) <= limits.shared_bytes, kernel


@pytest.mark.parametrize("queries", [1, 5])
def test_the_normalizer_is_given_though_the_result_is_not_read(vulkan, queries):
    def function(query, key):
        return ATTENTION(query, key, key, None, None, 0.5, 0.0, None, 0.0)[1]

    assert shaders(compare(vulkan, function, rand(1, 2, queries, 4), rand(1, 1, 6, 4))) == ["attention"]


def test_an_epilogue_gives_way_to_the_kernels_own_operands(vulkan):
    """Five operands leave a program seven places, and this one has eight inputs with the result."""

    def function(query, mask, spans, *others):
        result, normalizer = ATTENTION(query, query, query, mask, spans, 0.5, 0.0, None, 0.0)
        return sum(others, result), normalizer

    spans = torch.tensor([[[0, 1], [0, 2], [1, 3]]], dtype=torch.int32)
    others = [rand(1, 2, 3, 4, seed=seed) for seed in range(1, 8)]
    compare(vulkan, function, rand(1, 2, 3, 4), rand(1, 1, 3, 3), spans, *others)
