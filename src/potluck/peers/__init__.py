"""Train together without a server: gradient tracking between peers that each keep their own data.

Start at `algorithm/rules.py` for the mathematics, and at `site/peer.py` for one peer's run. `protocol/` is
what peers say to each other, `links/` carries it, and `roster.py` reads the list of sites.
"""

from potluck.peers.algorithm.topologies import topology
from potluck.peers.api import simulate, train
from potluck.peers.site.keys import keygen

__all__ = ["keygen", "simulate", "topology", "train"]
