"""Record what a model does to tensors, as a graph. Start at `capture.py`."""
