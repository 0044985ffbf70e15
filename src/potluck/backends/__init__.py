"""What a device must do, and the two ways of doing it: `torch/` and `vulkan/`. Start at `interface.py`."""
