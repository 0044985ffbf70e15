"""The passes of a training step, which `compiler/training.py` puts in order."""
