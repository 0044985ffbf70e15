"""Peers that take turns in one process. Between turns, any of them can be started, killed or cut off."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from potluck.peers.algorithm.topologies import Topology
from potluck.peers.links.local import LocalNetwork
from potluck.peers.site.peer import Peer
from potluck.peers.site.records import PeerResult
from potluck.peers.site.setup import PeerSetup
from potluck.training.loss import LossFn
from potluck.training.models import own_model
from potluck.training.randomness import working_on
from potluck.training.strategy import Turns


def numbered(count: int) -> tuple[str, ...]:
    return tuple(f"peer-{place}" for place in range(count))


class Simulation:
    def __init__(self, topology: Topology, patient: bool = True) -> None:
        self._patient = patient  # As `Mesh` means it.
        self.topology, self.names, self.network = topology, numbered(len(topology)), LocalNetwork()
        self.peers: dict[int, Peer] = {}
        self.runs: dict[int, Turns] = {}  # Of the peers that have not ended.
        self._stacks: dict[int, ExitStack] = {}  # What each peer holds until it ends.
        self._devices = ExitStack()

    def add(
        self,
        me: int,
        setup: PeerSetup,
        model: nn.Module | Callable[[], nn.Module],
        data: Any,
        loss_fn: LossFn | None,
    ) -> None:
        owned = own_model(model, setup.settings.seed)
        device = setup.device_for(owned, me)
        self._devices.enter_context(working_on(device))
        self._stacks[me] = ExitStack()
        peer = self.peers[me] = setup.build(
            self._stacks[me],
            owned,
            data,
            loss_fn,
            name=self.names[me],
            device=device,
            subfolder=self.names[me],
            quiet=me > 0,
        )
        peer.attach(self.network.join(me, peer.limit), self.topology, self.names, me, self._patient)
        self.runs[me] = peer.run()

    def turn(self) -> None:
        self.network.tick()
        for me, run in list(self.runs.items()):
            if next(run, None) is None:
                self._end(me)

    def kill(self, *members: int) -> None:
        for me in members:
            self._end(me)
            del self.peers[me]

    def finish(self) -> dict[int, PeerResult]:
        while self.runs:
            self.turn()
        return {me: peer.result() for me, peer in sorted(self.peers.items())}

    def close(self) -> None:
        for stack in self._stacks.values():
            stack.close()
        self._devices.close()

    def _end(self, me: int) -> None:
        del self.runs[me]
        self.network.links[me].close()
        self._stacks[me].close()
