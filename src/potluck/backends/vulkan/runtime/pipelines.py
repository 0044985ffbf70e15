"""Shipped SPIR-V, specialized into pipelines that are shared between replays."""

import ctypes
import os
import struct
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from potluck.backends.vulkan.compiler.dispatch import ARGUMENTS, Kernel
from potluck.backends.vulkan.runtime.device import Device
from potluck.backends.vulkan.runtime.linking import link
from potluck.backends.vulkan.runtime.spirv_module import shipped
from potluck.devices.vulkan.api import create, vk

_IDLE_PIPELINES = 256  # Kept for a later shape, beyond those in use.
_WORKGROUP_SIZE_ID = 200


class Pipelines:
    def __init__(self, device: Device) -> None:
        self._device = device
        arguments = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=ARGUMENTS.size)
        info = vk.VkPipelineLayoutCreateInfo(pushConstantRangeCount=1, pPushConstantRanges=arguments)
        self.layout = create(device.call.vkCreatePipelineLayout, device.handle, info, None)
        self._pipelines: dict[Kernel, int] = {}  # Oldest first.
        self._users: Counter[Kernel] = Counter()

    def acquire(self, kernels: Collection[Kernel]) -> dict[Kernel, int]:
        missing = [kernel for kernel in kernels if kernel not in self._pipelines]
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
        device, ids = self._device, shipped(kernel.shader).constant_ids
        subgroup = device.adapter.limits.subgroup
        values: dict[int, float] = {ids[name]: value for name, value in kernel.constants}
        values |= {_WORKGROUP_SIZE_ID: kernel.threads, ids["THREADS"]: kernel.threads}
        if "SUBGROUP" in ids:
            values[ids["SUBGROUP"]] = subgroup
        data = b"".join(
            struct.pack("f", v) if isinstance(v, float) else struct.pack("I", v & 0xFFFFFFFF)
            for v in values.values()
        )
        entries = (vk.VkSpecializationMapEntry * len(values))()
        for index, (entry, number) in enumerate(zip(entries, values, strict=True)):
            entry.constantID, entry.offset, entry.size = number, 4 * index, 4
        fixed = device.adapter.fixes_subgroup and "SUBGROUP" in ids
        code = link(kernel)
        source = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=ctypes.create_string_buffer(code))
        module = create(device.call.vkCreateShaderModule, device.handle, source, None)
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=subgroup)
            if fixed
            else None,
            flags=vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT * fixed,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=ctypes.create_string_buffer(b"main"),
            pSpecializationInfo=vk.VkSpecializationInfo(
                mapEntryCount=len(values),
                pMapEntries=entries,
                dataSize=len(data),
                pData=ctypes.create_string_buffer(data),
            ),
        )
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout, basePipelineIndex=-1)
        try:
            self._pipelines[kernel] = create(
                device.call.vkCreateComputePipelines, device.handle, 0, 1, info, None
            )
        finally:
            device.call.vkDestroyShaderModule(device.handle, module, None)

    def close(self) -> None:
        call, device = self._device.call, self._device.handle
        for pipeline in self._pipelines.values():
            call.vkDestroyPipeline(device, pipeline, None)
        call.vkDestroyPipelineLayout(device, self.layout, None)
