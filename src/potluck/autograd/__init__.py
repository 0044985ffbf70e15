"""Compiled forward and backward passes under torch's own autograd, for a loop that the user writes.

Start with `runner.py`, which turns a call into graphs, and `calls.py`, which runs them. `mirrors.py` and
`gradients.py` keep the host's tensors true to the device's, by the means in `watched.py`.
"""
