"""One worker's copy of the model, and how its device computes gradients.

Start at `replica.py`, the interface. `eager.py` runs autograd, `compiled.py` runs the forward and backward
passes as one graph, as `in_torch.py` does on the CPU and CUDA, and `opening.py` picks between them.
"""
