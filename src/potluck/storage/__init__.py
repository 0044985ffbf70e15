"""Writing to disk safely, in formats that run no code when read. Start at `disk.py`."""
