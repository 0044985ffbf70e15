"""The logical device and the queues that a process keeps on a card, however many workers use it.

Two logical devices would take turns on the card, with a switch of context at every turn. One queue
computes. The others, which not every card has, only copy what is streamed.
"""

import bisect
import ctypes
import threading
import time
from typing import Any

from potluck.devices.vulkan.adapters import Adapter
from potluck.devices.vulkan.api import Commands, chain, create, enumerate_all, strings, vk

HOST_MEMORY = "VK_EXT_external_memory_host"
_WAITS = 4096  # The latest are remembered.


class Queue:
    def __init__(self, adapter: Adapter, call: Commands) -> None:
        self.family = _compute_family(call, adapter)
        extensions, features = _requests(adapter)
        wanted = sorted([(self.family, 0), *adapter.copy_queues])
        counts = {family: index + 1 for family, index in wanted}
        priorities = (ctypes.c_float * len(wanted))(*[1.0] * len(wanted))
        queues = (vk.VkDeviceQueueCreateInfo * len(counts))(
            *(
                vk.VkDeviceQueueCreateInfo(
                    queueFamilyIndex=family, queueCount=count, pQueuePriorities=priorities
                )
                for family, count in counts.items()
            )
        )
        info = vk.VkDeviceCreateInfo(
            pNext=features,
            queueCreateInfoCount=len(queues),
            pQueueCreateInfos=queues,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        self.device = create(call.vkCreateDevice, adapter.handle, info, None)
        self.handle = create(call.vkGetDeviceQueue, self.device, self.family, 0)
        self.families = (ctypes.c_uint32 * len(counts))(*counts)  # All of which may use every buffer.
        self.lanes = [
            (family, create(call.vkGetDeviceQueue, self.device, family, index))
            for family, index in adapter.copy_queues
        ]
        self.lock = threading.RLock()  # Held to submit.
        self.finished = False  # Closed or lost: the next worker opens the card afresh.
        self.users = 0
        self.submissions = 0  # By all of its workers.
        self._waits: list[tuple[int, float]] = []  # How many of them a wait found finished, and when. Rising.

    def note_finished(self, submissions: int) -> None:
        with self.lock:
            if not self._waits or submissions > self._waits[-1][0]:
                self._waits.append((submissions, time.perf_counter()))
                if len(self._waits) > 2 * _WAITS:
                    del self._waits[:_WAITS]

    def seen_finished(self, submissions: int) -> float | None:
        """When a wait first found so many finished, or a later time if that was long ago."""
        with self.lock:
            place = bisect.bisect_left(self._waits, (submissions, 0.0))
            return self._waits[place][1] if place < len(self._waits) else None


_lock = threading.RLock()  # The garbage collector may close one worker while another opens.
_open: dict[int, Queue] = {}


def join(adapter: Adapter, call: Commands, queue: Queue | None = None) -> Queue:
    with _lock:
        if queue is None:
            queue = _open.get(adapter.handle)
            if queue is None or queue.finished:
                queue = _open[adapter.handle] = Queue(adapter, call)
        queue.users += 1
        return queue


def leave(queue: Queue, call: Commands) -> None:
    with _lock:
        queue.users -= 1
        if not queue.users:
            queue.finished = True
            call.vkDestroyDevice(queue.device, None)


def _compute_family(call: Commands, adapter: Adapter) -> int:
    families = enumerate_all(
        call.vkGetPhysicalDeviceQueueFamilyProperties, vk.VkQueueFamilyProperties, adapter.handle
    )
    return next(i for i, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)


def _requests(adapter: Adapter) -> tuple[list[str], Any]:
    """The extensions to enable, and the chain of features."""
    limits = adapter.limits
    extensions = sorted(adapter.extensions & {HOST_MEMORY, "VK_KHR_portability_subset"})
    features = [
        vk.VkPhysicalDeviceFeatures2(features=vk.VkPhysicalDeviceFeatures(shaderInt64=1)),
        vk.VkPhysicalDeviceVulkan11Features(storageBuffer16BitAccess=1),
        vk.VkPhysicalDeviceVulkan12Features(
            bufferDeviceAddress=1,
            storageBuffer8BitAccess=1,
            timelineSemaphore=1,
            shaderFloat16=limits.fp16_arithmetic,
            vulkanMemoryModel=bool(limits.cooperative),
            vulkanMemoryModelDeviceScope=bool(limits.cooperative),
        ),
    ]
    if adapter.fixes_subgroup:
        extensions.append("VK_EXT_subgroup_size_control")
        features.append(
            vk.VkPhysicalDeviceSubgroupSizeControlFeatures(subgroupSizeControl=1, computeFullSubgroups=1)
        )
    if limits.cooperative:
        extensions.append("VK_KHR_cooperative_matrix")
        features.append(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=1))
    if limits.cooperative_bf16:
        extensions.append("VK_KHR_shader_bfloat16")
        features.append(
            vk.VkPhysicalDeviceShaderBfloat16FeaturesKHR(
                shaderBFloat16Type=1, shaderBFloat16CooperativeMatrix=1
            )
        )
    return extensions, chain(*features)
