"""Train together without a server: gradient tracking between peers that each keep their own data."""

from potluck.peers.api import simulate, train
from potluck.peers.topologies import topology

__all__ = ["simulate", "topology", "train"]
