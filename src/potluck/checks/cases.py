"""The checks: a small piece of work for each kind of kernel. Their sizes leave the last tiles part empty."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from potluck.backends.interface import Backend
from potluck.checks.work import Work, difference
from potluck.devices.verdicts import FastPath, is_off
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGE, PAGED_ATTENTION
from potluck.ir.experts import EXPERT_LINEAR
from potluck.ir.ops import Value, aten
from potluck.ir.random import KEYED_UNIFORM
from potluck.ir.sampling import SAMPLE
from potluck.optim.adamw import AdamW4bit
from potluck.optim.agreement import Agreement, checked_step
from potluck.optim.kernels.vulkan_twin import VulkanTwin
from potluck.weights.backward import QUANTIZED_EXPERT_LINEAR_BACKWARD, QUANTIZED_LINEAR_BACKWARD
from potluck.weights.cross_entropy import CLASSES_AT_ONCE, LINEAR_CROSS_ENTROPY, LINEAR_CROSS_ENTROPY_BACKWARD
from potluck.weights.formats import FORMATS
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_LINEAR

# Of the largest result. A broken kernel is off by far more, and rounding by a quarter of these at most.
_FP32, _ROUNDED = 1e-4, 4e-2
_MATRIX_WAYS = FastPath.BF16_MATRICES, FastPath.MATRICES, FastPath.FP16_ARITHMETIC
_EVERY_KIND, _GPUS = ("vulkan", "cuda", "cpu"), ("vulkan", "cuda")


@dataclass(frozen=True)
class Check:
    name: str
    measure: Callable[[Backend], float | None]  # The difference, or None if the device does not do this work.
    tolerance: float
    shaders: tuple[FastPath, ...] = ()  # What it may rest on under Vulkan, the least missed first.
    kinds: tuple[str, ...] = _GPUS  # Of device. The CPU has few kernels that are not the references.
    short: tuple[str, ...] = ()  # The kinds on which it runs unasked.

    def paths(self, kind: str) -> tuple[FastPath, ...]:
        return {"vulkan": self.shaders, "cuda": (FastPath.TRITON,), "cpu": (FastPath.C_KERNELS,)}[kind]


def _compared(build: Callable[..., list[Value]], *arguments: object) -> Callable[[Backend], float | None]:
    def measure(backend: Backend) -> float | None:
        outputs = build(work := Work(), *arguments)
        if (results := work.run(backend, outputs)) is None:
            return None
        return max(map(difference, results, (work.tensors[value] for value in outputs)))

    return measure


def _rows(work: Work) -> list[Value]:
    table = work.floats(50, 300)
    x = work.call(aten.embedding.default, table, work.integers(50, 7))
    x = work.call(aten.mul.Tensor, work.call(aten.silu.default, x), work.floats(300))
    return [x, work.call(aten._softmax.default, x, -1, False)]


def _sums(work: Work) -> list[Value]:
    x = work.floats(130, 1100)
    return [
        *(work.call(aten.sum.dim_IntList, x, axes) for axes in ([0], [1], [0, 1])),
        work.call(aten.cumsum.default, x, 1),
        work.call(aten.argmax.default, work.given(work.normal(5, 3000)), 1),
        work.call(aten.native_layer_norm.default, x, [1100], work.floats(1100), work.floats(1100), 1e-5)[0],
    ]


def _random_numbers(work: Work) -> list[Value]:
    return [work.call(KEYED_UNIFORM, work.integers(1 << 62, 3), [3, 5, 70])]


def _product(work: Work, dtype: torch.dtype, rows: int) -> list[Value]:
    """With many rows, it is large enough for the largest tiles of the largest GPUs."""
    x, weight = work.floats(rows, 520, dtype=dtype), work.floats(1416, 520, dtype=dtype)
    return [work.call(aten.linear.default, x, weight)]


def _attention(work: Work, dtype: torch.dtype, gradients: bool) -> list[Value]:
    length, ends = 150, torch.arange(1, 151, dtype=torch.int32)
    heads = [work.floats(1, count, length, 128, dtype=dtype) for count in (4, 2, 2)]
    spans = work.given(torch.stack([(ends - 100).clamp(min=0), ends], 1)[None])
    operands = *heads, None, spans, 128**-0.5, 0.0, None, 0.0
    result, normalizer = work.call(ATTENTION, *operands)
    if not gradients:
        return [result]
    grad = work.floats(*result.shape, dtype=dtype)
    return [result, *work.call(ATTENTION_BACKWARD, grad, result, normalizer, *operands)]


def _decoding(work: Work) -> list[Value]:
    query = work.floats(1, 8, 2, 128, dtype=torch.float16)
    keys, values = (work.floats(1, 2, 20 * PAGE, 128, dtype=torch.float16) for _ in range(2))
    pages = work.given(torch.arange(20, dtype=torch.int32).flip(0).view(2, 10))
    spans = work.given(torch.tensor([[0, 10 * PAGE - 3], [5, 70]], dtype=torch.int32))
    return [work.call(PAGED_ATTENTION, query, keys, values, pages, spans, 128**-0.5, 0.0)]


def _quantized(work: Work, formats: tuple[str, ...], rows: int) -> list[Value]:
    x = work.floats(rows, 512)
    return [work.call(QUANTIZED_LINEAR, x, work.blocks(form, 72, 512), None, form, False) for form in formats]


def _unpacking(work: Work) -> list[Value]:
    return [work.call(DEQUANTIZE, work.blocks(form, 6, 512), form, torch.float32) for form in FORMATS]


def _quantized_gradient(work: Work) -> list[Value]:
    grad = work.floats(70, 72, dtype=torch.bfloat16)
    return [work.call(QUANTIZED_LINEAR_BACKWARD, grad, work.blocks("Q4_K", 72, 512), "Q4_K")]


def _experts_gradient(work: Work) -> list[Value]:
    grad, blocks = work.floats(70, 72, dtype=torch.bfloat16), work.blocks("Q4_K", 4, 72, 512)
    return [work.call(QUANTIZED_EXPERT_LINEAR_BACKWARD, grad, blocks, work.integers(4, 70), "Q4_K")]


def _experts(work: Work) -> list[Value]:
    weight = work.floats(4, 72, 136, dtype=torch.float16)
    return [
        work.call(EXPERT_LINEAR, work.floats(rows, 136, dtype=torch.float16), weight, work.integers(4, rows))
        for rows in (2, 70)
    ]


def _cross_entropy(work: Work) -> list[Value]:
    rows, classes = 70, CLASSES_AT_ONCE + 72
    x, weight = work.floats(rows, 64, dtype=torch.float16), work.given((work.normal(classes, 64) / 8).half())
    labels = torch.arange(rows) * (classes - 1) // (rows - 1)
    layer = [x], [weight], [""], [None], None, 0.0, work.given(labels.where(labels % 3 > 0, -100)), -100
    chosen, normalizers = work.call(LINEAR_CROSS_ENTROPY, *layer, False, False)
    wanted = [0, 1], [None, None], [torch.float32] * 2
    grad = work.floats(rows)
    return [chosen, *work.call(LINEAR_CROSS_ENTROPY_BACKWARD, *layer, normalizers, grad, None, *wanted)]


def _sampling(work: Work) -> list[Value]:
    settings = torch.tensor([[0, 0, 1, 0], [0.8, 40, 1, 0], [1, 0, 0.9, 0], [1, 0, 1, 0.05]]).float()
    scores = work.given(work.normal(4, 32003) * 3)
    return [work.call(SAMPLE, scores, work.given(settings), work.integers(1 << 62, 4))]


def _optimizer(backend: Backend, dtype: torch.dtype) -> float | None:
    """The part of the codes that differ from the reference's, or 1 if anything is off beyond rounding."""
    if is_off(FastPath.OPTIMIZER, backend.id):
        return None
    work, total = Work(), Agreement()
    params = [work.normal(size).to(backend.torch_device, dtype).requires_grad_() for size in (20_003, 70)]
    optimizer = AdamW4bit(params)
    twin = VulkanTwin(optimizer, backend) if backend.id.startswith("vulkan") else None
    for _ in range(3):
        for param in params:
            param.grad = work.normal(len(param)).to(param)
        total += checked_step(optimizer)
    if twin:
        twin.close()
    return 1.0 if total.beyond_rounding or total.distant_codes else total.unequal_codes / total.codes


def _checks() -> list[Check]:
    """What others rest on comes first, so that it takes the blame."""
    fp32, fp16, bf16 = torch.float32, torch.float16, torch.bfloat16
    attention = partial(Check, tolerance=_ROUNDED, shaders=(*_MATRIX_WAYS[1:], FastPath.ATTENTION))
    quantized = partial(
        Check, tolerance=_ROUNDED, shaders=(*_MATRIX_WAYS, FastPath.QUANTIZED), kinds=_EVERY_KIND
    )
    optimizer = partial(Check, tolerance=1e-2, shaders=(FastPath.OPTIMIZER,), kinds=_EVERY_KIND)
    usual = "Q4_K", "Q6_K"  # Nearly all of a Q4_K_M file.
    # Triton takes a second or more to compile a kernel, so few of its checks run unasked.
    vulkan, no_triton = ("vulkan",), ("vulkan", "cpu")
    return [
        Check("element-wise, softmax", _compared(_rows), _FP32, short=vulkan),
        Check("sums and norms", _compared(_sums), _FP32),
        Check("random numbers", _compared(_random_numbers), _FP32),
        Check("fp32 product", _compared(_product, fp32, 1100), _FP32, short=vulkan),
        Check("fp16 product", _compared(_product, fp16, 1100), _ROUNDED, _MATRIX_WAYS, short=vulkan),
        Check("bf16 product", _compared(_product, bf16, 1100), _ROUNDED, _MATRIX_WAYS, short=vulkan),
        Check("product, 40 rows", _compared(_product, fp16, 40), _ROUNDED, _MATRIX_WAYS),
        Check("product, 1 row", _compared(_product, bf16, 1), _ROUNDED, _MATRIX_WAYS, short=_GPUS),
        attention("attention", _compared(_attention, fp16, False), short=vulkan),
        attention("attention, bf16 gradients", _compared(_attention, bf16, True)),
        attention("attention, fp32 gradients", _compared(_attention, fp32, True)),
        attention("attention, decoding", _compared(_decoding), short=vulkan),
        quantized("quantized, 1 row", _compared(_quantized, usual, 1), short=_EVERY_KIND),
        quantized("quantized, 70 rows", _compared(_quantized, usual[:1], 70), short=no_triton),
        quantized("quantized, 300 rows", _compared(_quantized, usual[:1], 300), short=vulkan),
        quantized("quantized, every format", _compared(_quantized, tuple(FORMATS), 1)),
        quantized("unpacking, every format", _compared(_unpacking), tolerance=_FP32),
        quantized("quantized, gradient", _compared(_quantized_gradient)),
        Check("experts", _compared(_experts), _ROUNDED, (*_MATRIX_WAYS, FastPath.EXPERTS)),
        Check("experts, gradient", _compared(_experts_gradient), _ROUNDED, (*_MATRIX_WAYS, FastPath.EXPERTS)),
        Check("cross-entropy", _compared(_cross_entropy), _ROUNDED, (*_MATRIX_WAYS, FastPath.CROSS_ENTROPY)),
        Check("sampling", _compared(_sampling), 0, (FastPath.SAMPLING,)),
        optimizer("optimizer, fp32", partial(_optimizer, dtype=fp32), short=no_triton),
        optimizer("optimizer, bf16", partial(_optimizer, dtype=bf16)),
    ]


CHECKS = {check.name: check for check in _checks()}
