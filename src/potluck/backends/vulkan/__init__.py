"""Any GPU, through Vulkan. Start at `backend.py`: `compiler/` lowers a split, and `runtime/` runs it."""
