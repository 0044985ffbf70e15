"""Data beyond `len()` and `[i]`: loaders, streams, and batches made early. Start at `loaders.py`."""
