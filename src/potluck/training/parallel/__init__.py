"""A run divided among workers, each of which takes a part of every batch.

Start at `data_parallel.py`, one worker's run, and `gradient_sync.py`. A worker runs in the caller's process
(`inline.py`), in one that potluck starts (`supervisor.py`, `worker.py`), or in torchrun's (`torchrun.py`).
"""
