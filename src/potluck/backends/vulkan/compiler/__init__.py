"""From ATen operations to shader dispatches, with no device. Start at `lowering.py`."""
