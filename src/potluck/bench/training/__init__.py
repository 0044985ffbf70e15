"""`bench train` (`eager.py`) and `bench train-vulkan` (`vulkan.py`). Start at `workloads.py`."""
