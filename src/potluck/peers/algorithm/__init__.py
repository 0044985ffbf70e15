"""Gradient tracking, apart from any network. Start at `rules.py`, then `gossip.py`."""
