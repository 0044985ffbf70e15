"""Devices differ in their limits. Some are tried for real, and the others by pretending."""

import functools
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import compare, needs, rand, record

from potluck.backends.vulkan.compiler import lowering
from potluck.backends.vulkan.runtime.linking import link
from potluck.backends.vulkan.runtime.spirv_module import shipped
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.sampling import SAMPLE


def every_shader(x, weight):
    heads = x.view(1, -1, 2, x.shape[1] // 2).transpose(1, 2)
    attention = [F.scaled_dot_product_attention(q, heads, heads) for q in (heads, heads[:, :, :1])]
    products = F.linear(x, weight).relu(), F.linear(x[:3], weight), x[:1] @ weight.T.contiguous(), x.T @ x
    tokens = SAMPLE(x, (x[:, :4] > -1).float(), x.argmax(1))
    return x + 1, x.softmax(1), x.sum(0), x.argmax(), x.cumsum(1), tokens, *products, *attention


def test_every_shader_is_valid_on_this_device(vulkan):
    compare(vulkan, every_shader, rand(70, 72), rand(40, 72), tolerance=1e-4)


@pytest.mark.parametrize("subgroup", [4, 16])
@pytest.mark.slow
def test_other_subgroup_sizes_with_each_specialized_shader_validated(driver, subgroup):
    """Lavapipe's subgroup is as wide as it is told that the processor's vectors are."""
    software = [i for i, adapter in enumerate(driver.adapters) if adapter.name.startswith("llvmpipe")]
    needs(software, "lavapipe")
    script = f"""
from backends.vulkan.test_limits import *
from potluck.devices.vulkan import adapters
from potluck.backends.vulkan import backend
vulkan = backend.VulkanBackend({software[0]})
assert vulkan.limits.subgroup == {subgroup}
compare(vulkan, every_shader, rand(70, 72), rand(40, 72), tolerance=1e-4, software={subgroup == 4})
assert not adapters.instance().messages
"""
    environment = os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * subgroup), "VK_LAYER_DISABLES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_least_device_with_few_workgroups_along_an_axis(vulkan):
    least = {"threads": 128, "shared_bytes": 16384, "groups": 13, "software": False}
    compare(vulkan, every_shader, rand(70, 72), rand(40, 72), tolerance=1e-4, **least)


def test_a_tensor_above_the_binding_limit(vulkan):
    """Lavapipe binds at most 128 MiB. Shaders take addresses, which have no such limit."""
    table = rand(1031).repeat(33 << 10).view(-1, 1024)
    table[-1] += 9
    rows = torch.tensor([0, len(table) - 1])
    assert table.nbytes > 128 << 20
    compare(vulkan, lambda x, i: (F.embedding(i, x), F.linear(x[-1:], x)), table, rows)


@functools.cache
def assembly(shader):
    """The shader's specialization constants by number, and the instruction that makes each name."""
    text = subprocess.run(
        ["spirv-dis"], input=shipped(shader).words.tobytes(), capture_output=True, check=True
    ).stdout.decode()
    made = {name: rest.split() for name, rest in re.findall(r"(%\w+) = Op(.*)", text)}
    return re.findall(r"OpDecorate (%\w+) SpecId (\d+)", text), made


def shared_bytes(kernel, subgroup):
    """What the shader itself declares with these constants."""
    ids = shipped(kernel.shader).constant_ids
    values = {ids[name]: int(v) for name, v in kernel.constants if name != "SCALE"}
    values |= {200: kernel.threads, 201: kernel.threads, 202: subgroup}
    numbers, made = assembly(kernel.shader)
    specialized = {name: values.get(int(number)) for name, number in numbers}
    operations = {
        "IAdd": lambda a, b: a + b,
        "ISub": lambda a, b: a - b,
        "IMul": lambda a, b: a * b,
        "UDiv": lambda a, b: a // b,
        "IEqual": lambda a, b: a == b,
        "ULessThan": lambda a, b: a < b,
        "UGreaterThan": lambda a, b: a > b,
        "LogicalAnd": lambda a, b: a and b,
        "Select": lambda which, a, b: a if which else b,
    }

    def value(name):
        """A constant's value, or a type's size."""
        match made[name]:
            case _ if specialized.get(name) is not None:
                return specialized[name]
            case ["SpecConstantOp", _, operation, *arguments]:
                return operations[operation](*map(value, arguments))
            case ["Constant" | "SpecConstant", _, number]:
                return int(number)
            case ["SpecConstantTrue" | "SpecConstantFalse" | "ConstantTrue" | "ConstantFalse" as kind, _]:
                return kind.endswith("True")
            case ["TypeInt" | "TypeFloat", bits, *_]:
                return int(bits) // 8
            case ["TypeVector", element, count]:
                return value(element) * int(count)
            case ["TypeArray", element, count]:
                return value(element) * value(count)
            case ["TypePointer", _, pointee]:
                return value(pointee)
        raise AssertionError(made[name])

    return sum(
        value(words[1]) for words in made.values() if words[0] == "Variable" and words[2] == "Workgroup"
    )


DEVICES = {
    "least": Limits(),
    "mobile": Limits(subgroup=16, threads=256),
    "Intel": Limits(subgroup=16, threads=1024, shared_bytes=32768, cooperative=(8, 8, 16)),
    "NVIDIA": Limits(subgroup=32, threads=1024, shared_bytes=49152, cooperative=(16, 16, 16)),
    "AMD": Limits(subgroup=64, threads=1024, shared_bytes=32768, cooperative=(16, 16, 16)),
    "widest": Limits(subgroup=64),
}


@pytest.mark.parametrize("name", DEVICES)
def test_every_dispatch_keeps_within_a_devices_limits(name):
    needs(shutil.which("spirv-dis"), "spirv-dis")
    limits, dispatches = DEVICES[name], {}
    for dtype, rows, columns in [(torch.float32, 4096, 1024), (torch.half, 4096, 128), (torch.half, 40, 256)]:
        inputs = [torch.empty(n, columns, dtype=dtype, device="meta") for n in (rows, 2 * rows)]
        levels = lowering.lower(record(every_shader, inputs, limits)[0], limits).code.levels
        dispatches |= {dispatch.kernel: dispatch for level in levels for dispatch in level}
    for kernel, dispatch in dispatches.items():
        assert kernel.threads <= limits.threads and max(dispatch.grid(limits.groups)) <= limits.groups
        assert kernel.threads % limits.subgroup == 0 or "SUBGROUP" not in shipped(kernel.shader).constant_ids
        assert shared_bytes(kernel, limits.subgroup) <= limits.shared_bytes, kernel
        if limits.cooperative:  # CI has no device that would validate these.
            subprocess.run(["spirv-val", "--target-env", "vulkan1.2", "-"], input=link(kernel), check=True)
