"""The optimizer's update for each kind of device. Start at `reference.py`, which the others must equal."""
