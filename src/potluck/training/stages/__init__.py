"""A replica that is cut into stages, each on a device of its own.

Start at `replica.py`. `fitting.py` chooses the cut, `compiler.py` compiles each stage and counts its memory,
`staged_model.py` holds the weights on the devices, and `choice.py` groups devices into replicas.
`ranks.py` keeps stages in step that have a process each.
"""
