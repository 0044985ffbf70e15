"""Any GPU, through Vulkan. Start at `backend.py`: `compiler/` lowers a split, and `runtime/` runs it.

Other packages reach it through the backend interface, or through `handwritten.py`.
"""
