"""`AdamW4bit`, an AdamW that keeps both of its moments in 4 bits.

Start at `kernels/reference.py`, the update in plain PyTorch, and `codecs.py`, the formats. `adamw.py` is the
optimizer. It sorts its tensors into kernel launches (`launches.py`), and reuses those while no tensor has
moved (`snapshot.py`).
"""
