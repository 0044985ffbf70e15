"""The graph that every pass reads and writes. Start at `ops.py`, then `graph.py` and `builder.py`."""
