"""Divide a graph's batch over replicas, and its weights over devices. Start at `replicas.py`."""
