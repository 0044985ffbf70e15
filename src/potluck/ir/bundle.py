"""`potluck.bundle`: one value that depends on several, since passes give a forward pass one result.

It marks the end of the forward pass in a graph of both passes, and is taken out before the graph runs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from potluck.ir.library import REFERENCES, define


def bundle(results: Sequence[Tensor]) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


BUNDLE = define("(Tensor[] results) -> Tensor", bundle)
del REFERENCES[BUNDLE]  # Or it would be decomposed into a constant.
