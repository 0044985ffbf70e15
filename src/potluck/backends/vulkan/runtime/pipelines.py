"""Shipped SPIR-V, specialized into pipelines that are shared between replays.

What the driver compiles is kept on disk, with a pipeline cache of its own for each pipeline. So a process
reads only what it uses, stores each result as soon as it exists, and has nothing to merge with another.
"""

import contextlib
import ctypes
import os
import struct
import threading
from collections import deque
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from potluck.backends.vulkan.compiler.dispatch import ARGUMENTS, Kernel
from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.backends.vulkan.runtime.linking import link
from potluck.backends.vulkan.runtime.spirv_module import shipped
from potluck.devices.vulkan.api import create, vk
from potluck.errors import Error
from potluck.storage.cache import Cache
from potluck.waiting import waiting_for

_IDLE_PIPELINES = 1024  # Kept for a later shape, beyond those in use.
_WORKGROUP_SIZE_ID = 200


@dataclass(eq=False)
class Pipeline:
    handle: int
    users: int = 0


class Pipelines:
    def __init__(self, device: VulkanDevice) -> None:
        self._device = device
        arguments = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=ARGUMENTS.size)
        info = vk.VkPipelineLayoutCreateInfo(pushConstantRangeCount=1, pPushConstantRanges=arguments)
        self.layout = create(device.call.vkCreatePipelineLayout, device.handle, info, None)
        self._pipelines: dict[Kernel, Pipeline] = {}  # The least recently used first.
        self._ahead: dict[Kernel, Future[None]] = {}  # Left to `anticipate`'s threads, and not yet asked for.
        self._disk = Cache("pipeline")
        self.built = self.found_on_disk = 0

    def acquire(self, kernels: Collection[Kernel]) -> dict[Kernel, Pipeline]:
        self._settle([kernel for kernel in kernels if kernel in self._ahead])
        if missing := [kernel for kernel in kernels if kernel not in self._pipelines]:
            for shader in {kernel.shader for kernel in missing}:
                shipped(shader)  # Parsed here, or else every thread would parse it.
            # The driver compiles outside the interpreter's lock.
            with (
                waiting_for(f"compiling shaders for {self._device.name}"),
                ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as threads,
            ):
                self.found_on_disk += sum(threads.map(self._build, missing))
            self.built += len(missing)
        pipelines = {kernel: self._pipelines.pop(kernel) for kernel in kernels}
        self._pipelines |= pipelines
        for pipeline in pipelines.values():
            pipeline.users += 1
        return pipelines

    def anticipate(self, kernels: Iterable[Kernel], owner: object) -> None:
        """Build in the background what another length will want, so that it need not wait.

        The threads keep `owner` alive, since collecting it would close the device under them.
        """
        fresh = {k: Future[None]() for k in kernels if k not in self._pipelines and k not in self._ahead}
        self._ahead |= fresh
        waiting = deque(fresh.items())
        for _ in range(min(len(fresh), max((os.cpu_count() or 1) // 2, 1))):
            threading.Thread(target=self._build_ahead, args=(waiting, owner), daemon=True).start()

    def _build_ahead(self, waiting: deque[tuple[Kernel, Future[None]]], owner: object) -> None:
        while True:
            try:
                kernel, future = waiting.pop()
            except IndexError:
                return
            if future.set_running_or_notify_cancel():
                try:
                    with contextlib.suppress(Error):  # `acquire` tries again, and reports it.
                        self._build(kernel)
                finally:
                    future.set_result(None)

    def _settle(self, kernels: Iterable[Kernel]) -> None:
        """Take these back from the background, and wait for those that it has begun."""
        for future in [future for future in map(self._ahead.pop, kernels) if not future.cancel()]:
            future.result()

    def release(self, pipelines: Iterable[Pipeline]) -> None:
        for pipeline in pipelines:
            pipeline.users -= 1
        idle = [kernel for kernel, pipeline in self._pipelines.copy().items() if not pipeline.users]
        for kernel in idle[:-_IDLE_PIPELINES]:
            self._device.call.vkDestroyPipeline(self._device.handle, self._pipelines.pop(kernel).handle, None)

    def _build(self, kernel: Kernel) -> bool:
        """Returns whether the disk had it."""
        device, call = self._device, self._device.call
        code, key = link(kernel), device.adapter.compiler + repr(kernel).encode()
        stored = self._disk.read(key) or b""
        source = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=ctypes.create_string_buffer(code))
        known = vk.VkPipelineCacheCreateInfo(
            initialDataSize=len(stored), pInitialData=ctypes.create_string_buffer(stored)
        )
        module = cache = 0
        try:
            module = create(call.vkCreateShaderModule, device.handle, source, None)
            cache = create(call.vkCreatePipelineCache, device.handle, known, None)
            info = vk.VkComputePipelineCreateInfo(
                flags=vk.VK_PIPELINE_CREATE_DISPATCH_BASE_BIT,  # A long dispatch goes in parts.
                stage=self._stage(kernel, module),
                layout=self.layout,
                basePipelineIndex=-1,
            )
            handle = create(call.vkCreateComputePipelines, device.handle, cache, 1, info, None)
            self._pipelines[kernel] = Pipeline(handle)
            size = ctypes.c_size_t()
            call.vkGetPipelineCacheData(device.handle, cache, ctypes.byref(size), None)
            if size.value != len(stored):
                data = ctypes.create_string_buffer(size.value)
                call.vkGetPipelineCacheData(device.handle, cache, ctypes.byref(size), data)
                self._disk.write(key, data.raw[: size.value])
        finally:
            call.vkDestroyPipelineCache(device.handle, cache, None)
            call.vkDestroyShaderModule(device.handle, module, None)
        return bool(stored)

    def _stage(self, kernel: Kernel, module: int) -> Any:
        """The module with the kernel's specialization constants."""
        adapter, ids = self._device.adapter, shipped(kernel.shader).constant_ids
        subgroup = int(dict(kernel.constants).get("SUBGROUP", adapter.limits.subgroup))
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
        fixed = adapter.fixes_subgroup and "SUBGROUP" in ids
        return vk.VkPipelineShaderStageCreateInfo(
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

    def close(self) -> None:
        self._settle(list(self._ahead))
        call, device = self._device.call, self._device.handle
        for pipeline in self._pipelines.values():
            call.vkDestroyPipeline(device, pipeline.handle, None)
        call.vkDestroyPipelineLayout(device, self.layout, None)
