"""Each ATen operation that runs on Vulkan, as a rule that rewrites it into primitives."""

from potluck.backends.vulkan.compiler.ops import (
    arithmetic,
    attention,
    cross_entropy,
    experts,
    gradients,
    images,
    indexing,
    products,
    quantized,
    reductions,
    sampling,
    shapes,
)
from potluck.backends.vulkan.compiler.ops.rules import RULES, has_rule, rewrite

__all__ = [
    "RULES",
    "arithmetic",
    "attention",
    "cross_entropy",
    "experts",
    "gradients",
    "has_rule",
    "images",
    "indexing",
    "products",
    "quantized",
    "reductions",
    "rewrite",
    "sampling",
    "shapes",
]
