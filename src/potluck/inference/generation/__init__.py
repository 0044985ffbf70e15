"""`Program.generate`. Start at `generator.py`, then the engine in `batching.py`.

`general.py`, `stateful.py` and `packing.py` are the general path, for what the engine does not take.
"""
