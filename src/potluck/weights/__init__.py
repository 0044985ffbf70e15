"""Where a weight's numbers come from: a model's own tensors, or files. Start at `sources.py`."""
