"""Run compiled graphs on open devices. Start at `session.py`."""
