"""The logical device and the one queue that a process keeps on a card, however many workers use it.

Two logical devices would take turns on the card, with a switch of context at every turn.
"""

import ctypes
import threading
from typing import Any

from potluck.devices.vulkan.adapters import Adapter
from potluck.devices.vulkan.api import Commands, chain, create, enumerate_all, strings, vk

HOST_MEMORY = "VK_EXT_external_memory_host"


class Queue:
    def __init__(self, adapter: Adapter, call: Commands) -> None:
        self.family = _compute_family(call, adapter)
        extensions, features = _requests(adapter)
        queues = vk.VkDeviceQueueCreateInfo(
            queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=ctypes.c_float(1)
        )
        info = vk.VkDeviceCreateInfo(
            pNext=features,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queues,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        self.device = create(call.vkCreateDevice, adapter.handle, info, None)
        self.handle = create(call.vkGetDeviceQueue, self.device, self.family, 0)
        self.lock = threading.RLock()  # Held to submit.
        self.finished = False  # Closed or lost: the next worker opens the card afresh.
        self.users = 0
        self.submissions = 0  # By all of its workers.
        self.last_wait = 0, 0.0  # How many of them the latest wait found finished, and at what time.


_lock = threading.RLock()  # The garbage collector may close one worker while another opens.
_open: dict[int, Queue] = {}


def join(adapter: Adapter, call: Commands) -> Queue:
    with _lock:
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
