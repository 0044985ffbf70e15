"""Which of a device's heaps hold tensors.

A card's are in its own memory only, since the host's would be many times slower. To an integrated GPU all
heaps are the same chips, and the one that it calls its own may be only 512 MB.
"""

from typing import Any

from potluck.devices.vulkan.api import vk


def tensor_heaps(memory: Any, integrated: bool) -> list[int]:
    """The heaps of a `VkPhysicalDeviceMemoryProperties` that tensors may use, the best first."""
    heaps = memory.memoryHeaps[: memory.memoryHeapCount]

    def merit(index: int) -> tuple[int, int]:
        return heaps[index].flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT, heaps[index].size

    ranked = sorted(range(len(heaps)), key=merit, reverse=True)
    return ranked if integrated else ranked[:1]


def tensor_types(memory: Any, integrated: bool, allowed: int) -> list[int]:
    """The types of memory to try in turn: on each of those heaps, the first whose bit is in `allowed`."""
    types = [index for index in range(memory.memoryTypeCount) if allowed >> index & 1]
    first = {memory.memoryTypes[index].heapIndex: index for index in reversed(types)}
    return [first[heap] for heap in tensor_heaps(memory, integrated) if heap in first]


def host_types(memory: Any, wishes: list[int], allowed: int) -> list[int]:
    """The first allowed type that has all the properties of a wish, going by the earliest wish."""
    types = [index for index in range(memory.memoryTypeCount) if allowed >> index & 1]
    return [i for wish in wishes for i in types if memory.memoryTypes[i].propertyFlags & wish == wish][:1]
