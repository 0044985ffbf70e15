"""The shaders for matrix units give the right numbers, on a lavapipe that has cooperative matrices.

Debian's has none, so this runs in a process of its own, on the one that .ci/install-drivers fetches. That
takes seconds to compile each product of two blocks, so the tiles are far smaller than a GPU's.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan import test_attention as attention
from backends.vulkan.harness import compare, needs_drivers, rand, shaders
from backends.vulkan.test_quantized import linear
from weights.random_blocks import random_blocks

from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.compiler.matmul import Product
from potluck.devices.vulkan.adapters import instance
from potluck.weights import operations


def products(vulkan):
    """Whole tiles and overhanging ones: of several subgroups, and then of two slices along K."""
    Product.tilings = lambda product, limits: [product.cooperative_tiling(32, 16, 16, 1, limits)]
    inputs = [rand(*shape, dtype=torch.float16) for shape in [(40, 72), (56, 72), (40, 56)]]
    assert shaders(compare(vulkan, lambda a, b, c: F.linear(a, b) + c, *inputs)) == ["matmul_cooperative"]
    Product.tilings = lambda product, limits: [product.cooperative_tiling(16, 16, 16, 2, limits)]
    a, b = rand(72, 40, dtype=torch.bfloat16) * 1e9, rand(72, 24, dtype=torch.bfloat16) * 1e-12
    assert shaders(compare(vulkan, lambda a, b: a.T @ b, a, b)) == ["matmul_cooperative"]


def quantized_products(vulkan):
    """Two tiles each way that overhang, with an epilogue; and rows that end within a subgroup's strips."""
    operations.has_cpu_kernels = lambda: False  # They round activations to 8 bits.
    x, blocks = rand(19, 512) * torch.logspace(-9, 9, 19)[:, None], random_blocks("Q4_K", 20, 512)

    def evened(x, blocks):
        return linear("Q4_K", False)(x, blocks) / x.abs().amax(1, keepdim=True)

    assert shaders(compare(vulkan, evened, x, blocks, tolerance=2e-3)).count("quantized_matmul") == 1
    x, blocks = rand(16, 96, dtype=torch.float16), random_blocks("Q8_0", 13, 96)
    assert "quantized_matmul" in shaders(compare(vulkan, linear("Q8_0"), x, blocks))


def attention_and_its_gradients(vulkan):
    lowered = attention.CASES["causal"].check(vulkan, torch.float16)
    assert shaders(lowered).count("attention_cooperative") == 4


@pytest.mark.slow
def test_products_and_attention_match_torch_under_the_validation_layers():
    lavapipe = needs_drivers() / "lavapipe-26.2"
    environment = os.environ | {
        "VK_ICD_FILENAMES": str(next(lavapipe.glob("share/vulkan/icd.d/*.json"))),
        "VK_LAYER_PATH": str(lavapipe / "share/vulkan/explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_VALIDATE_SYNC": "1",
        "LD_LIBRARY_PATH": str(lavapipe / "lib"),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    for older in ("VK_LAYER_DISABLES", "VK_LAYER_ENABLES"):
        environment.pop(older, None)
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    backend = VulkanBackend(0)
    assert "libVkLayer_khronos_validation" in Path("/proc/self/maps").read_text()
    products(backend)
    quantized_products(backend)
    attention_and_its_gradients(backend)
    backend.close()
    assert not instance().messages
