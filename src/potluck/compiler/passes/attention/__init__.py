"""Finding attention (`fuse.py`), its mask's structure (`masks.py`) and its cache (`caches.py`)."""
