"""Saving a run and resuming it. Start at `folder.py`."""
