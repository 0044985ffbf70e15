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

from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.compiler.matmul import Product
from potluck.devices.vulkan.adapters import instance


def products(vulkan):
    """Whole tiles and overhanging ones: of several subgroups, and then of two slices along K."""
    Product.tilings = lambda product, limits: [product.cooperative_tiling(32, 16, 16, 1, limits)]
    inputs = [rand(*shape, dtype=torch.float16) for shape in [(40, 72), (56, 72), (40, 56)]]
    assert shaders(compare(vulkan, lambda a, b, c: F.linear(a, b) + c, *inputs)) == ["matmul_cooperative"]
    Product.tilings = lambda product, limits: [product.cooperative_tiling(16, 16, 16, 2, limits)]
    a, b = rand(72, 40, dtype=torch.bfloat16) * 1e9, rand(72, 24, dtype=torch.bfloat16) * 1e-12
    assert shaders(compare(vulkan, lambda a, b: a.T @ b, a, b)) == ["matmul_cooperative"]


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
    attention_and_its_gradients(backend)
    backend.close()
    assert not instance().messages
