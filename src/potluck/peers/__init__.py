"""Train together without a server: gradient tracking between peers that each keep their own data."""

from potluck.peers.api import simulate, train
from potluck.peers.keys import keygen
from potluck.peers.topologies import topology

__all__ = ["keygen", "simulate", "topology", "train"]
