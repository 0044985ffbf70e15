"""Where a weight's numbers come from: a model's own tensors, or files. Start at `sources.py`.

For quantized ones, read `formats.py`, `operations.py` and `quantized.py`.
"""
