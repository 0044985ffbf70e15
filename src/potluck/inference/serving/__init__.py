"""One replica of `potluck serve`: a process that takes jobs and sends back events.

Start at `replica.py`. `continuous.py` serves on the engine, and `in_turn.py` what the engine does not take.
"""
