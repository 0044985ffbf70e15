"""One worker's copy of the model, eager or compiled. Start at `replica.py`."""
