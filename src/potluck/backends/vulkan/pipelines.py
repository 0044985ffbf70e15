"""Shipped SPIR-V, specialized into pipelines that are shared between replays."""

import ctypes
import os
import struct
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from potluck.backends.vulkan.api import create, vk
from potluck.backends.vulkan.device import Device
from potluck.backends.vulkan.dispatch import ARGUMENTS, Kernel

_IDLE_PIPELINES = 256  # Kept for a later shape, beyond those in use.
_WORKGROUP_SIZE_ID = 200
_OP_NAME, _OP_DECORATE, _OP_FUNCTION, _SPEC_ID = 5, 71, 54, 1


@cache
def spirv(shader: str) -> bytes:
    return (Path(__file__).with_name("spirv") / f"{shader}.spv").read_bytes()


@cache
def constant_ids(shader: str) -> dict[str, int]:
    """The shader's specialization constants, by their names in its source."""
    code = spirv(shader)
    words, at = memoryview(code).cast("I"), 5
    names, ids = {}, {}
    while (opcode := words[at] & 0xFFFF) != _OP_FUNCTION:
        end = at + (words[at] >> 16)
        if opcode == _OP_NAME:
            names[words[at + 1]] = code[4 * at + 8 : 4 * end].rstrip(b"\0").decode()
        elif opcode == _OP_DECORATE and words[at + 2] == _SPEC_ID:
            ids[words[at + 1]] = words[at + 3]
        at = end
    return {names[result]: number for result, number in ids.items() if result in names}


class Pipelines:
    def __init__(self, device: Device) -> None:
        self._device = device
        arguments = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=ARGUMENTS.size)
        info = vk.VkPipelineLayoutCreateInfo(pushConstantRangeCount=1, pPushConstantRanges=arguments)
        self.layout = create(device.call.vkCreatePipelineLayout, device.handle, info, None)
        self._modules: dict[str, int] = {}
        self._pipelines: dict[Kernel, int] = {}  # Oldest first.
        self._users: Counter[Kernel] = Counter()

    def acquire(self, kernels: Collection[Kernel]) -> dict[Kernel, int]:
        missing = [kernel for kernel in kernels if kernel not in self._pipelines]
        for shader in {kernel.shader for kernel in missing} - self._modules.keys():
            code = np.frombuffer(spirv(shader), np.uint32)
            info = vk.VkShaderModuleCreateInfo(codeSize=code.nbytes, pCode=code.ctypes.data)
            self._modules[shader] = create(self._device.call.vkCreateShaderModule, self._device.handle, info, None)
        if len(missing) > 1:  # The driver compiles outside the interpreter's lock.
            with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as threads:
                list(threads.map(self._build, missing))
        elif missing:
            self._build(missing[0])
        self._users.update(iter(kernels))
        return {kernel: self._pipelines[kernel] for kernel in kernels}

    def release(self, kernels: Collection[Kernel]) -> None:
        self._users -= Counter(iter(kernels))
        idle = [kernel for kernel in self._pipelines if kernel not in self._users]
        for kernel in idle[:-_IDLE_PIPELINES]:
            self._device.call.vkDestroyPipeline(self._device.handle, self._pipelines.pop(kernel), None)

    def _build(self, kernel: Kernel) -> None:
        device, ids = self._device, constant_ids(kernel.shader)
        subgroup = device.adapter.limits.subgroup
        values: dict[int, float] = dict(enumerate(kernel.table))
        values |= {ids[name]: value for name, value in kernel.constants}
        values |= {_WORKGROUP_SIZE_ID: kernel.threads, ids["THREADS"]: kernel.threads}
        if "SUBGROUP" in ids:
            values[ids["SUBGROUP"]] = subgroup
        data = b"".join(struct.pack("f", v) if isinstance(v, float) else struct.pack("I", v & 0xFFFFFFFF) for v in values.values())
        entries = (vk.VkSpecializationMapEntry * len(values))()
        for index, (entry, number) in enumerate(zip(entries, values, strict=True)):
            entry.constantID, entry.offset, entry.size = number, 4 * index, 4
        fixed = device.adapter.fixes_subgroup and "SUBGROUP" in ids
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=subgroup) if fixed else None,
            flags=vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT * fixed,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=self._modules[kernel.shader],
            pName=ctypes.create_string_buffer(b"main"),
            pSpecializationInfo=vk.VkSpecializationInfo(
                mapEntryCount=len(values), pMapEntries=entries, dataSize=len(data), pData=ctypes.create_string_buffer(data)
            ),
        )
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout, basePipelineIndex=-1)
        self._pipelines[kernel] = create(device.call.vkCreateComputePipelines, device.handle, 0, 1, info, None)

    def close(self) -> None:
        call, device = self._device.call, self._device.handle
        for pipeline in self._pipelines.values():
            call.vkDestroyPipeline(device, pipeline, None)
        for module in self._modules.values():
            call.vkDestroyShaderModule(device, module, None)
        call.vkDestroyPipelineLayout(device, self.layout, None)
