"""Train together without a server: gradient tracking between peers that each keep their own data."""

from potluck.peers.algorithm.topologies import topology
from potluck.peers.api import simulate, train
from potluck.peers.site.keys import keygen

__all__ = ["keygen", "simulate", "topology", "train"]
