"""Sparing Python's garbage collector work that would find nothing."""

import gc

_FROZEN_BY_PYTHON = 2000  # Objects, at most.


def age_new_objects() -> None:
    """Move them among the old, or a great many would set off a full collection."""
    if gc.get_freeze_count() < _FROZEN_BY_PYTHON:  # What a program has frozen must stay so.
        gc.freeze()
        gc.unfreeze()
