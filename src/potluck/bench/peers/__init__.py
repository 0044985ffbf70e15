"""`bench peers`: `simulated.py` runs peers in one process, and `sites.py` gives each its own."""
