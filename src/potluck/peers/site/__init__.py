"""One peer's run, its options and its keys. Start at `peer.py`."""
