"""Fit a job into its devices' memory. `fitting.py` makes the plan, and `batching.py` keeps a run to it."""
