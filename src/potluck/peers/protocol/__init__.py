"""What peers say to each other. Start at `wire.py`, then `mesh.py`."""
