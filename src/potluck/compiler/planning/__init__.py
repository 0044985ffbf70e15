"""Place operations on devices, and tensors in memory. Start at `schedule.py`, then `place.py`."""
