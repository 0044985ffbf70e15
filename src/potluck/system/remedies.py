"""Where each system keeps what potluck needs, and what to tell a user who lacks it."""

import os
import sys
from pathlib import Path


def vulkan_loader() -> str:
    """A name or a path for `ctypes.CDLL`."""
    if sys.platform == "darwin":  # It searches neither the SDK's folder nor Homebrew's for a bare name.
        name = "libvulkan.1.dylib"
        roots = [
            os.environ.get("VULKAN_SDK"),
            os.environ.get("HOMEBREW_PREFIX"),
            "/opt/homebrew",
            "/usr/local",
        ]
        paths = [Path(root, "lib", name) for root in roots if root]
        paths += sorted(Path(os.path.expanduser("~/VulkanSDK")).glob(f"*/macOS/lib/{name}"), reverse=True)
        return next((str(path) for path in paths if path.is_file()), name)
    return "vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"


def install_vulkan() -> str:
    return {
        "win32": "Install the newest driver from your GPU's maker (AMD, Intel or NVIDIA), which has Vulkan.",
        "darwin": 'Install the Vulkan SDK, or run "brew install vulkan-loader molten-vk".',
    }.get(
        sys.platform,
        "Install the Vulkan loader and your GPU's driver: on Debian or Ubuntu, libvulkan1, and "
        "mesa-vulkan-drivers (AMD, Intel) or NVIDIA's own driver.",
    )


def install_compiler() -> str:
    compiler = {
        "win32": "Put MinGW-w64's gcc on PATH (MSYS2 has it, and Visual C++ cannot build the kernels)",
        "darwin": 'Install a C compiler with "xcode-select --install"',
    }.get(sys.platform, "Install a C compiler (gcc or clang)")
    return f"{compiler}, then reinstall potluck with pip's --no-cache-dir."


def install_triton() -> str:
    if sys.platform == "win32":
        return "On Windows it needs the triton-windows package that goes with this torch."
    return "It needs the triton package that goes with this torch, a C compiler and Python's headers."
