"""The measurements behind `potluck bench`, each beside a rival: the usual other way to do the same job.

Start at `harness/`, which all share. `graph.py` is a short example of a benchmark.
"""
