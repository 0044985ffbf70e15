"""Memory, pipelines and command buffers on an open card. Start at `context.py`, then `recording.py`."""
