"""What it means on Vulkan that a fast path is off. A refused operation is decomposed, or goes to the CPU."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from potluck.devices.verdicts import FastPath
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGED_ATTENTION
from potluck.ir.experts import EXPERT_LINEAR
from potluck.ir.ops import aten
from potluck.ir.sampling import SAMPLE
from potluck.weights.backward import QUANTIZED_EXPERT_LINEAR_BACKWARD, QUANTIZED_LINEAR_BACKWARD
from potluck.weights.cross_entropy import CROSS_ENTROPIES
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

_LIMITS: dict[str, dict[str, Any]] = {
    FastPath.BF16_MATRICES: {"cooperative_bf16": False},
    FastPath.MATRICES: {"cooperative": None, "cooperative_bf16": False},
    FastPath.FP16_ARITHMETIC: {"fp16_arithmetic": False},
}
_OPERATIONS: dict[str, tuple[Any, ...]] = {
    FastPath.ATTENTION: (
        *(ATTENTION, ATTENTION_BACKWARD, PAGED_ATTENTION),
        aten.scaled_dot_product_attention.default,
    ),
    FastPath.QUANTIZED: (
        *(DEQUANTIZE, QUANTIZED_LINEAR, QUANTIZED_LINEAR_BACKWARD, QUANTIZED_EXPERT_LINEAR),
        QUANTIZED_EXPERT_LINEAR_BACKWARD,
        *CROSS_ENTROPIES,  # They unpack a quantized last layer.
    ),
    FastPath.EXPERTS: (EXPERT_LINEAR, QUANTIZED_EXPERT_LINEAR, QUANTIZED_EXPERT_LINEAR_BACKWARD),
    FastPath.CROSS_ENTROPY: CROSS_ENTROPIES,
    FastPath.SAMPLING: (SAMPLE,),
}


def limits_without(limits: Limits, off: Collection[str]) -> Limits:
    return replace(limits, **{name: value for path in off for name, value in _LIMITS.get(path, {}).items()})


def operations_of(off: Collection[str]) -> frozenset[Any]:
    return frozenset(target for path in off for target in _OPERATIONS.get(path, ()))
