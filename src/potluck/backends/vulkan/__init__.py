"""The Vulkan backend: ctypes on the system loader, shipped SPIR-V, and recorded command buffers."""
