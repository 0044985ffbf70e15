"""The training step, sample order, worker processes and checkpoints."""
