"""What worker processes share: collectives, pickles and signals. Start at `process_group.py`."""
