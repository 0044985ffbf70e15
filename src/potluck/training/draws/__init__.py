"""The model's random numbers, keyed by each sample's place in the stream, so that no layout changes them.

Start at `compiler/trace/draws.py`, which turns seeds into numbers. `sites.py` gives each draw the seeds of
its samples, and `survey.py` finds out where in a draw those lie. `eager.py` takes over torch's random
operations where there is no graph, with the help of `kernels.py`.
"""
