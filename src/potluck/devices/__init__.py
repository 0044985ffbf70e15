"""List and choose devices, and read sizes and shares. Start at `listing.py`."""
