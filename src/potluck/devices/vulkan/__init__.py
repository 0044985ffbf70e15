"""Vulkan's loader, and what each card offers. Start at `adapters.py`; `api.py` has the bindings."""
