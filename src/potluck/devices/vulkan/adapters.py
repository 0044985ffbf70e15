"""The process's Vulkan instance, and what each physical device can do. Nothing here opens a device."""

import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from ctypes import byref
from dataclasses import dataclass, field
from typing import Any

from potluck.devices.vulkan.api import Commands, chain, create, enumerate_all, strings, vk
from potluck.devices.vulkan.heaps import tensor_heaps
from potluck.devices.vulkan.quirks import Quirks, Traits, overrides, quirks_of
from potluck.errors import Error
from potluck.system.remedies import install_vulkan

VULKAN_1_2, VULKAN_1_3 = 1 << 22 | 2 << 12, 1 << 22 | 3 << 12
INSTALL = install_vulkan()
_FORKED = (
    "This process was forked after Vulkan was first used, and has none of the driver's threads. "
    'Start it with multiprocessing\'s "spawn" method.'
)
_TYPES = {2: "discrete", 1: "integrated", 3: "virtual", 0: "other", 4: "software"}  # Best first.
_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"


@dataclass(frozen=True)
class Limits:
    """What choosing a kernel needs to know of a device. The defaults are the least that potluck accepts."""

    subgroup: int = 4
    threads: int = 128
    shared_bytes: int = 16384
    groups: int = 65535  # Along one axis.
    allocation_bytes: int = 1 << 30
    fp16_arithmetic: bool = False
    cooperative: tuple[int, int, int] | None = None  # M, N and K of a subgroup's fp16 matrices.
    cooperative_bf16: bool = False  # Matrices of that shape also take bf16. Both kinds sum in fp32.
    few_registers: bool = False  # As in `Quirks`.
    software: bool = False
    least_subgroup: int | None = None  # Where a kernel may ask for a smaller size than `subgroup`.
    attention_tile: int = 64  # As in `Quirks`, as is the next.
    cores: int = 132
    matvec_subgroup: int | None = None  # For one row by quantized weights, in place of `subgroup`.
    largest_tile: int = 128  # The rows of a product's.


@dataclass(frozen=True)
class Adapter:
    """One physical device. `lacks` names what it would need for potluck to use it."""

    handle: int
    name: str
    type: str
    driver: str
    uuid: bytes = b""
    lacks: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    extensions: frozenset[str] = frozenset()
    fixes_subgroup: bool = False
    vendor: int = 0
    slot: tuple[int, int, int] | None = None  # PCI domain, bus and device.
    compiler: bytes = b""  # Differs between devices and drivers that cannot share compiled pipelines.
    quirks: Quirks = field(default_factory=Quirks)
    copy_queues: tuple[tuple[int, int], ...] = ()  # Each one's family, and its index in that.

    @property
    def features(self) -> tuple[str, ...]:
        optional = {
            "fp16-arithmetic": self.limits.fp16_arithmetic,
            "cooperative-matrix": self.limits.cooperative,
            "cooperative-matrix-bf16": self.limits.cooperative_bf16,
            "slower-than-cpu": self.quirks.slower_than_cpu,
        }
        return f"subgroup-{self.limits.subgroup}", *(name for name, present in optional.items() if present)


class Instance:
    """Lives as long as the process: drivers do not survive being loaded and unloaded again and again."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.process = os.getpid()
        self.messages: list[str] = []  # From the validation layer.
        loader = Commands(None, "Vulkan")
        # The loader switches the layer on. We only listen to it.
        validate = _VALIDATION_LAYER in os.environ.get("VK_INSTANCE_LAYERS", "")
        wanted = ["VK_KHR_portability_enumeration", *["VK_EXT_debug_utils"] * validate]
        offered = enumerate_all(loader.vkEnumerateInstanceExtensionProperties, vk.VkExtensionProperties, None)
        extensions = sorted({extension.extensionName.decode() for extension in offered}.intersection(wanted))
        info = vk.VkInstanceCreateInfo(
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * (wanted[0] in extensions),
            pApplicationInfo=vk.VkApplicationInfo(apiVersion=VULKAN_1_3),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        self.handle = create(loader.vkCreateInstance, info, None)
        self.call = Commands(self.handle, "Vulkan")
        if "VK_EXT_debug_utils" in extensions:
            self._listen()
        handles = enumerate_all(self.call.vkEnumeratePhysicalDevices, ctypes.c_void_p, self.handle)
        order = list(_TYPES.values())
        found = [_describe(self.call, handle, given) for handle in handles]
        self.adapters = sorted(found, key=lambda adapter: order.index(adapter.type))

    def _listen(self) -> None:
        def note(severity: int, kind: int, data: int, user: int) -> int:
            message = vk.VkDebugUtilsMessengerCallbackDataEXT.from_address(data).pMessage
            self.messages.append(ctypes.string_at(message).decode(errors="replace"))
            print(self.messages[-1], file=sys.stderr)
            return 0

        word, pointer = ctypes.c_uint32, ctypes.c_void_p
        self._callback = ctypes.CFUNCTYPE(word, word, word, pointer, pointer)(note)
        info = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=ctypes.cast(self._callback, pointer).value,
        )
        create(self.call.vkCreateDebugUtilsMessengerEXT, self.handle, info, None)


_lock = threading.Lock()
_instance: list[Instance] = []


def instance() -> Instance:
    """Raises `Error`, saying what to install, where there is no loader or no driver."""
    with _lock:
        if not _instance:
            try:
                _instance.append(Instance(overrides()))
            except OSError as error:
                raise Error(f"This machine has no Vulkan loader. {INSTALL}") from error
            except Error as error:
                raise Error(f"This machine has no working Vulkan driver. {INSTALL}") from error
        if _instance[0].process != os.getpid():
            raise Error(_FORKED)
        return _instance[0]


def adapters() -> list[Adapter]:
    """The usable devices, in the order of their ids: real GPUs first."""
    try:
        return [found for found in instance().adapters if not found.lacks]
    except Error:
        return []


def adapter(index: int) -> Adapter:
    """The device `vulkan:index`, or an `Error` that says why there is none."""
    usable = adapters()
    if 0 <= index < len(usable):
        return usable[index]
    asked = f"vulkan:{index} was asked for"
    try:
        unfit = [
            f" {a.name} lacks {', '.join(a.lacks)}; a newer driver may help."
            for a in instance().adapters
            if a.lacks
        ]
    except Error as error:
        raise Error(f"{asked}. {error}") from error
    has = ", ".join(f"vulkan:{i}" for i in range(len(usable))) or "no usable Vulkan device"
    remedy = 'Run "potluck devices" to list them.' if usable else INSTALL
    raise Error(f"{asked}, but this machine has {has}.{''.join(unfit)} {remedy}")


def memory(device: Adapter) -> tuple[int, int]:
    """Total and free bytes of the heaps that hold tensors. A driver that gives no budget seems empty."""
    heaps = _heaps(device)
    return sum(size for size, _, _ in heaps), sum(max(0, budget - used) for _, budget, used in heaps)


def usage(device: Adapter) -> int:
    """The bytes that this process has taken of those heaps, or 0 if the driver does not say."""
    return sum(used for _, _, used in _heaps(device))


def _heaps(device: Adapter) -> list[tuple[int, int, int]]:
    """The size, budget and usage of each."""
    budget, properties = (
        vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT(),
        vk.VkPhysicalDeviceMemoryProperties2(),
    )
    budgeted = "VK_EXT_memory_budget" in device.extensions
    if budgeted:
        chain(properties, budget)
    instance().call.vkGetPhysicalDeviceMemoryProperties2(device.handle, byref(properties))
    heaps = tensor_heaps(properties.memoryProperties, device.type == "integrated")
    sizes = {heap: properties.memoryProperties.memoryHeaps[heap].size for heap in heaps}
    return [
        (size, budget.heapBudget[h] if budgeted else size, budget.heapUsage[h]) for h, size in sizes.items()
    ]


def _describe(call: Commands, handle: int, given: dict[str, Any]) -> Adapter:
    basic = vk.VkPhysicalDeviceProperties()
    call.vkGetPhysicalDeviceProperties(handle, byref(basic))
    name, kind = basic.deviceName.decode(errors="replace"), _TYPES.get(basic.deviceType, "other")
    if basic.apiVersion < VULKAN_1_2:
        return Adapter(handle, name, kind, "", lacks=("Vulkan 1.2",))
    offered = enumerate_all(call.vkEnumerateDeviceExtensionProperties, vk.VkExtensionProperties, handle, None)
    extensions = frozenset(extension.extensionName.decode() for extension in offered)

    core, v11, v12 = (
        vk.VkPhysicalDeviceFeatures2(),
        vk.VkPhysicalDeviceVulkan11Features(),
        vk.VkPhysicalDeviceVulkan12Features(),
    )
    sizes = vk.VkPhysicalDeviceSubgroupSizeControlFeatures()
    matrices = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()
    bf16 = vk.VkPhysicalDeviceShaderBfloat16FeaturesKHR()
    optional = {
        "VK_EXT_subgroup_size_control": sizes,
        "VK_KHR_cooperative_matrix": matrices,
        "VK_KHR_shader_bfloat16": bf16,
    }
    chain(core, v11, v12, *(features for extension, features in optional.items() if extension in extensions))
    call.vkGetPhysicalDeviceFeatures2(handle, byref(core))

    p11, p12 = vk.VkPhysicalDeviceVulkan11Properties(), vk.VkPhysicalDeviceVulkan12Properties()
    size_range = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
    bus, on_bus = vk.VkPhysicalDevicePCIBusInfoPropertiesEXT(), "VK_EXT_pci_bus_info" in extensions
    buffers, units, multiprocessors, dots = (
        vk.VkPhysicalDeviceMaintenance4Properties(),
        vk.VkPhysicalDeviceShaderCoreProperties2AMD(),
        vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV(),
        vk.VkPhysicalDeviceShaderIntegerDotProductProperties(),
    )
    optional = {
        "VK_EXT_subgroup_size_control": size_range,
        "VK_EXT_pci_bus_info": bus,
        "VK_KHR_maintenance4": buffers,
        "VK_AMD_shader_core_properties2": units,
        "VK_NV_shader_sm_builtins": multiprocessors,
        "VK_KHR_shader_integer_dot_product": dots,
    }
    extras = (each for extension, each in optional.items() if extension in extensions)
    properties = chain(vk.VkPhysicalDeviceProperties2(), p11, p12, *extras)
    call.vkGetPhysicalDeviceProperties2(handle, byref(properties))

    needs = {
        "bufferDeviceAddress": v12.bufferDeviceAddress,
        "shaderInt64": core.features.shaderInt64,
        "storageBuffer16BitAccess": v11.storageBuffer16BitAccess,
        "storageBuffer8BitAccess": v12.storageBuffer8BitAccess,
        "shaderSignedZeroInfNanPreserveFloat32": p12.shaderSignedZeroInfNanPreserveFloat32,
        "subgroup shuffles": p11.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT,
        "subgroup votes": p11.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_VOTE_BIT,
        "subgroups of 4 to 128": 4 <= p11.subgroupSize <= 128,
    }
    traits = Traits(
        basic.vendorID,
        name,
        p12.driverName.decode(errors="replace"),
        kind == "integrated",
        size_range.minSubgroupSize,
        units.activeComputeUnitCount or multiprocessors.shaderSMCount,
        bool(dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
    )
    quirks = quirks_of(traits, given)
    has_matrices = matrices.cooperativeMatrix and v12.shaderFloat16 and v12.vulkanMemoryModelDeviceScope
    shapes = _matrix_shapes(call, handle) if has_matrices and quirks.cooperative else {}
    cooperative = max(shapes.get(vk.VK_COMPONENT_TYPE_FLOAT16_KHR, ()), default=None)
    bf16_shapes = shapes.get(vk.VK_COMPONENT_TYPE_BFLOAT16_KHR, ())
    # Where the size is left to the driver, it may launch subgroups that are only partly filled.
    fixes_subgroup = bool(
        size_range.minSubgroupSize < size_range.maxSubgroupSize
        and size_range.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
        and sizes.computeFullSubgroups
    )
    chosen = fixes_subgroup and size_range.minSubgroupSize <= quirks.subgroup <= size_range.maxSubgroupSize
    subgroup = quirks.subgroup if chosen else p11.subgroupSize
    threads = min(basic.limits.maxComputeWorkGroupInvocations, basic.limits.maxComputeWorkGroupSize[0])
    if fixes_subgroup:
        threads = min(threads, size_range.maxComputeWorkgroupSubgroups * size_range.minSubgroupSize)
    limits = Limits(
        subgroup=subgroup,
        least_subgroup=size_range.minSubgroupSize if fixes_subgroup else None,
        threads=threads,
        shared_bytes=basic.limits.maxComputeSharedMemorySize,
        groups=min(*basic.limits.maxComputeWorkGroupCount, 1 << 20),
        allocation_bytes=min(p11.maxMemoryAllocationSize, buffers.maxBufferSize or 1 << 62),
        fp16_arithmetic=bool(v12.shaderFloat16),
        cooperative=cooperative,
        cooperative_bf16=bool(bf16.shaderBFloat16CooperativeMatrix) and cooperative in bf16_shapes,
        few_registers=quirks.few_registers,
        attention_tile=quirks.attention_tile,
        cores=quirks.cores,
        software=kind == "software",
    )
    driver = f"{traits.driver} {p12.driverInfo.decode(errors='replace')}".strip()
    lacks = tuple(need for need, met in needs.items() if not met)
    slot = (bus.pciDomain, bus.pciBus, bus.pciDevice) if on_bus else None
    uuid, vendor = bytes(p11.deviceUUID), basic.vendorID
    identity = f"{vendor} {basic.deviceID} {name} {driver} {cooperative} {subgroup}"
    compiler = bytes(basic.pipelineCacheUUID) + identity.encode()
    families = enumerate_all(
        call.vkGetPhysicalDeviceQueueFamilyProperties, vk.VkQueueFamilyProperties, handle
    )
    return Adapter(
        handle,
        name,
        kind,
        driver,
        uuid,
        lacks,
        limits,
        extensions,
        fixes_subgroup,
        vendor,
        slot,
        compiler,
        quirks,
        copy_queues(
            [(each.queueFlags, each.queueCount) for each in families],
            quirks.copy_queues * (kind == "discrete"),
        ),
    )


def copy_queues(families: Sequence[tuple[int, int]], most: int) -> tuple[tuple[int, int], ...]:
    """Given each family's flags and count: of the card's copy engines, or else of its second way to compute.

    >>> graphics, compute, transfer, video = 1, 2, 4, 32
    >>> copy_queues([(graphics | compute | transfer, 16), (video | transfer, 1), (transfer, 2)], 2)
    ((2, 0), (2, 1))
    >>> copy_queues([(graphics | compute | transfer, 1), (compute | transfer, 4)], 2)
    ((1, 0),)
    """
    aside = vk.VK_QUEUE_SPARSE_BINDING_BIT | vk.VK_QUEUE_PROTECTED_BIT
    for family, (flags, count) in enumerate(families):
        if flags & ~aside == vk.VK_QUEUE_TRANSFER_BIT:
            return tuple((family, index) for index in range(min(count, most)))
    computing = [family for family, (flags, _) in enumerate(families) if flags & vk.VK_QUEUE_COMPUTE_BIT]
    return tuple((family, 0) for family in computing[1:2] if most)


def _matrix_shapes(call: Commands, handle: int) -> dict[int, list[tuple[int, int, int]]]:
    """For each type of operand, the shapes that the shaders can use: a subgroup's, with sums in fp32."""
    single, query = vk.VK_COMPONENT_TYPE_FLOAT32_KHR, call.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR
    shapes: dict[int, list[tuple[int, int, int]]] = {}
    for m in enumerate_all(query, vk.VkCooperativeMatrixPropertiesKHR, handle):
        shape, wanted = (m.MSize, m.NSize, m.KSize), (m.AType, single, single, vk.VK_SCOPE_SUBGROUP_KHR)
        if (m.BType, m.CType, m.ResultType, m.scope) == wanted and set(shape) <= {8, 16}:
            shapes.setdefault(m.AType, []).append(shape)
    return shapes
