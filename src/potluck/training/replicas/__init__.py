"""One worker's copy of the model, and how its device computes gradients.

Start at `replica.py`, the interface. `eager.py` runs autograd, `compiled.py` runs the forward and backward
passes as one graph, and `opening.py` picks between them.
"""
