import math

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import compare, execute, rand, record

import potluck
from potluck.ir.random import KEYED_UNIFORM

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.0, -2.0, 2.5, 3.0, 6.0, 1e-20, 88.0, -88.0, 1e4, 3e38]
EDGES += [math.inf, -math.inf, math.nan]

UNARY = {
    name: getattr(torch, name)
    for name in [
        "exp",
        "expm1",
        "exp2",
        "log",
        "log1p",
        "log2",
        "log10",
        "sqrt",
        "rsqrt",
        "sin",
        "cos",
        "tan",
        "tanh",
        "erf",
        "floor",
        "ceil",
        "trunc",
        "round",
        "neg",
        "abs",
        "reciprocal",
        "relu",
        "sigmoid",
        "isnan",
        "isinf",
        "logical_not",
    ]
}
UNARY |= {
    "sign": lambda x: x.sign() + 0 * x,
    "silu": F.silu,
    "elu": lambda x: F.elu(x, 0.7),
    "leaky_relu": F.leaky_relu,
    "hardtanh": F.hardtanh,
    "softplus": F.softplus,
    "clamp": lambda x: x.clamp(-0.3, 2),
    "powers": lambda x: (x**2, x**3, x**-2, x**0, x**1.7, 2**x),
}


def each_element_matches(vulkan, function, *inputs, rtol, atol=1e-37):
    split, expected = record(function, inputs, vulkan.limits)
    for actual, wanted in zip(execute(vulkan, vulkan.lower(split), inputs), expected, strict=False):
        torch.testing.assert_close(actual, wanted, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
def test_a_function_is_accurate_for_every_element_at_every_scale(vulkan, name):
    x = torch.cat([rand(500) * 10 ** torch.linspace(-6, 2, 500), rand(501) * 3, torch.tensor(EDGES)])
    each_element_matches(vulkan, UNARY[name], x, rtol=2e-5, atol=2e-38 if name != "silu" else 1e-35)


def test_sines_of_huge_angles_are_exact_enough(vulkan):
    x = rand(1001) * 10 ** torch.linspace(0, 37, 1001)
    each_element_matches(vulkan, lambda x: (x.sin(), x.cos()), x, rtol=2e-6, atol=1e-9)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gelu(vulkan, dtype):
    compare(vulkan, lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), rand(1000, dtype=dtype) * 3)


def pairs(values, dtype):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous().unbind()


def test_binary_operations_agree_on_every_pair_of_edge_values(vulkan):
    def function(a, b):
        ordered = a == b, a != b, a < b, a <= b, a > b, a >= b
        return a + b, a - b, a * b, a.maximum(b), a.minimum(b), a.fmod(b), a.remainder(b), *ordered

    each_element_matches(vulkan, function, *pairs([x for x in EDGES if x != 3e38], torch.float32), rtol=1e-6)
    each_element_matches(
        vulkan, lambda a, b: (a / b, a**b), *pairs(EDGES[2:12] + EDGES[-3:] + [0.0], torch.float32), rtol=1e-5
    )


def test_whole_quotients_of_floats_are_whole(vulkan):
    a, b = pairs([float(n) for n in range(-20, 50) if n], torch.float32)

    def function(a, b):
        truncated, true = (a.div(b, rounding_mode=mode) for mode in ("trunc", None))
        return (a / b).floor(), a // b, truncated, true.ceil()

    each_element_matches(vulkan, function, a * b, b, rtol=0)
    each_element_matches(vulkan, function, a, b, rtol=0)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_divide_as_in_torch(vulkan, dtype):
    top = torch.iinfo(dtype).max
    a, b = pairs([1, 2, 7, 100, top, top - 1, *([] if dtype == torch.uint8 else [-1, -7, -top])], dtype)

    def function(a, b):
        return (
            (a + b) // 3,
            a * b - a.abs(),
            a // b,
            a % b,
            a.fmod(b),
            (a & b | ~a) ^ b,
            a.maximum(b) ** 2,
            a < b,
            a / b,
        )

    compare(vulkan, function, a, b)


def test_booleans(vulkan):
    def function(a, b, x):
        return (
            a + b,
            a * b,
            (a & ~b) | (a ^ b),
            a.logical_and(x),
            a.logical_or(b).logical_xor(x),
            x.masked_fill(a, -math.inf),
            a * 2.5,
        )

    compare(
        vulkan, function, rand(24, dtype=torch.bool), rand(24, dtype=torch.bool, seed=1), rand(24).round()
    )


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, torch.bool])
def test_casts_are_exact(vulkan, source):
    x = (rand(64) * 30).abs().to(source)
    each_element_matches(
        vulkan, lambda x: [x.to(t) for t in (*FLOATS, torch.int64, torch.uint8, torch.bool)], x, rtol=0
    )


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_halves_round_to_nearest_even_even_inside_a_chain(vulkan, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    ties = (every[:-1].double() / 2 + every[1:].double() / 2).float()
    x = torch.cat(
        [every, ties, ties * (1 + 2**-23), ties * (1 - 2**-23), torch.tensor([65519.9, 65520, 3.4e38])]
    )
    each_element_matches(
        vulkan, lambda x: (x.to(dtype), x.to(dtype).float()), x[x.abs() > 2e-38], rtol=0, atol=0
    )


def test_scalars_and_mixed_types_promote_as_in_torch(vulkan):
    def function(h, n, x):
        big = n + (1 << 40), n * -(1 << 33), n == 3.0, n > 0.5
        return (
            h + x,
            n * 0.5,
            h == 0.1,
            torch.add(x, n, alpha=3),
            1 - x,
            2 / x,
            x.where(n > 0, h),
            x.clamp(min=h),
            *big,
        )

    compare(vulkan, function, torch.tensor([0.1, 2, -3], dtype=torch.half), torch.tensor([3, -4, 0]), rand(3))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((), ()),
        ((1,), (7,)),
        ((0, 3), (3,)),
        ((5, 1, 3), (7, 1)),
        ((4, 8), (4, 1)),
        ((2, 1, 2, 1, 2, 1), (3, 1, 3, 1, 4)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_shapes_broadcast(vulkan, left, right, dtype):
    compare(vulkan, lambda a, b: a * b + a, rand(*left, dtype=dtype), rand(*right, dtype=dtype, seed=1))


def test_a_chain_over_strided_views_is_one_dispatch_with_no_copy(vulkan):
    def function(a, b):
        a, b = a.permute(2, 0, 1)[1::2, :, 1:], b.flip(0)[:, None, 3].expand(4, 5, 6)[..., :5]
        return ((a + b) * (a - b)).tanh().transpose(0, 2)

    lowered = compare(vulkan, lambda a, b: function(a, b[..., None]).contiguous(), rand(5, 6, 8), rand(4, 7))
    assert (lowered.steps, lowered.temporaries) == (1, ())


def test_a_large_transpose_goes_by_tiles(vulkan):
    def function(a, b):
        return a.permute(2, 1, 0) + b, b.mT[..., :32].contiguous(), a.mT.contiguous()

    lowered = compare(vulkan, function, rand(64, 33, 96), rand(96, 33, 64), tolerance=0)
    assert [dict(each.kernel.constants)["TILED"] for each in lowered.code.levels[0]] == [True, True, False]


def test_a_chain_too_long_or_too_wide_for_one_program_is_cut(vulkan):
    def function(*xs):
        y = sum(xs)
        for i in range(40):
            y = (y * 0.9 + i % 3).sin()
        return y

    assert 1 < compare(vulkan, function, *(rand(7, seed=i) for i in range(20))).steps < 10


def test_dividing_an_integer_by_zero_is_an_error(vulkan):
    split, _ = record(torch.floor_divide, [torch.tensor([4]), torch.tensor([2])], vulkan.limits)
    with pytest.raises(potluck.Error, match="divided by zero"):
        execute(vulkan, vulkan.lower(split), [torch.tensor([4]), torch.tensor([0])])


def test_a_power_or_a_root_that_a_float_can_hold_is_exact(vulkan):
    table = [(a, b, a**b) for a in range(-40, 300) for b in range(25) if abs(a**b) <= 1 << 24]
    table += [(2, b, 2.0**b) for b in range(-126, 128)] + [(10, b, 10.0**b) for b in range(11)]
    table += [(a * a, b / 2, a**b) for a in range(1, 200) for b in (1, 3)]
    bases, exponents, exact = torch.tensor(table, dtype=torch.float32).T.contiguous()
    whole, twos = torch.arange(1.0, 4097), torch.arange(-126.0, 128)

    def function(bases, exponents, whole, twos):
        return bases**exponents, (whole * whole).sqrt(), twos.exp2(), 2**twos

    split, _ = record(function, inputs := (bases, exponents, whole, twos), vulkan.limits)
    powers = (2 ** twos.double()).float()
    for actual, wanted in zip(
        execute(vulkan, vulkan.lower(split), inputs), (exact, whole, powers, powers), strict=False
    ):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    "function", [torch.log, torch.log2, torch.log10, torch.sqrt, lambda x: torch.div(1000, x)]
)
def test_whole_numbers_and_powers_give_the_nearest_float(vulkan, function):
    x = torch.cat(
        [
            torch.arange(1.0, 300),
            2 ** torch.arange(-60.0, 60).double(),
            10 ** torch.arange(-20.0, 20).double(),
        ]
    ).float()
    split, _ = record(function, [x], vulkan.limits)
    actual = execute(vulkan, vulkan.lower(split), [x])[0]
    torch.testing.assert_close(actual, function(x.double()).float(), rtol=0, atol=0)


def test_distances_fall_in_the_same_logarithmic_buckets(vulkan):
    """As T5's relative positions do."""

    def buckets(n):
        return [
            ((n / near).log() / math.log(far / near) * near).long()
            for near, far in ((8, 128), (16, 128), (4, 972))
        ]

    compare(vulkan, buckets, torch.arange(1.0, 5000))


@pytest.mark.parametrize("length", [41, 49, 55])
def test_the_mean_of_equal_numbers_is_that_number(vulkan, length):
    def function(x):
        pooled = F.avg_pool1d(x, length), F.adaptive_avg_pool1d(x, 1), F.adaptive_avg_pool1d(x, 2)
        return x.mean(1), x.var(1), *pooled

    compare(vulkan, function, torch.arange(1.0, 30)[:, None].repeat(1, length), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32])
def test_an_integer_cast_to_a_float_compares_with_zero(vulkan, dtype):
    def function(n):
        x = n.float()
        return x > 0, x >= 0, x < 0, x <= 0, n.long().float() > 0, x.sign(), x.relu()

    compare(vulkan, function, torch.tensor([0, 1, -1, 0, 7]).to(dtype))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_an_image_of_bytes_rounds_as_torch_does(driver, mode):
    def resize(image):
        return F.interpolate(image, scale_factor=1.7, mode=mode)

    with potluck.schedule(resize, devices="vulkan:0") as program:
        assert torch.equal(program(image := rand(2, 3, 4, 4, dtype=torch.uint8)), resize(image))


@pytest.mark.parametrize("shape", [(9,), (3, 1, 7), (2, 3, 5, 8), (2, 2, 3, 2, 3, 2)])
def test_keyed_uniform_gives_the_references_bits(vulkan, shape):
    def draw(keys):
        numbers = KEYED_UNIFORM(keys, shape)
        return numbers, numbers.transpose(0, -1).flatten()[1:] < 0.3

    keys = torch.randint(-(2**63), 2**63 - 1, shape[:1], generator=torch.Generator().manual_seed(0))
    compare(vulkan, draw, keys, tolerance=1e-12)
