"""Several workers on one run: starting them, and combining their gradients. Start at `supervisor.py`."""
