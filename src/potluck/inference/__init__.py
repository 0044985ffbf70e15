"""`schedule`, `shard` and the programs that they make. Start at `api.py`, then `program.py`."""
