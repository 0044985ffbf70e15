"""Problems with known answers, and a simulation whose faults a test can script."""

from typing import ClassVar

import torch
from torch import nn
from torch.utils.data import TensorDataset

from potluck import peers
from potluck.peers.site.setup import make_setup
from potluck.peers.site.simulation import Simulation

SIZE = 6


class Point(nn.Module):
    def __init__(self, start=0.0, dtype=torch.float64):
        super().__init__()
        self.x = nn.Parameter(torch.full((SIZE,), start, dtype=dtype))


def bowl(peer, samples=1):
    """Peer `peer`'s quadratic: its own curvatures and its own centre."""
    generator = torch.Generator().manual_seed(peer)
    curvature = 0.5 + torch.rand(SIZE, generator=generator, dtype=torch.float64)
    centre = 3 * torch.randn(SIZE, generator=generator, dtype=torch.float64)
    return TensorDataset(curvature.expand(samples, SIZE), centre.expand(samples, SIZE))


def bowl_loss(model, batch):
    curvature, centre = batch
    return (curvature * (model.x - centre) ** 2).sum(1).mean() / 2


def optimum(members, weights=None):
    curvatures, centres = (
        torch.stack(part) for part in zip(*(bowl(peer)[0] for peer in members), strict=True)
    )
    if weights is not None:
        curvatures = curvatures * torch.tensor(weights)[:, None]
    return (curvatures * centres).sum(0) / curvatures.sum(0)


def error(result, members, weights=None):
    return (result.model.x.detach() - optimum(members, weights)).abs().max().item()


def sgd(lr, **options):
    return lambda parameters: torch.optim.SGD(parameters, lr=lr, **options)


QUIET = {"batch_size": 1, "verbose": False, "eval_every": 10**6, "devices": "cpu"}


def network(dropout=0.2):
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 4)
    )


def blobs(label, samples=24):
    """Samples of one class alone."""
    generator = torch.Generator().manual_seed(label)
    points = 2 * torch.eye(8)[label % 4] + 0.5 * torch.randn(samples, 8, generator=generator)
    return TensorDataset(points, torch.full((samples,), label % 4))


def classify(model, batch):
    return nn.functional.cross_entropy(model(batch[0].to(next(model.parameters()).dtype)).float(), batch[1])


class Scripted(Simulation):
    """Peers on quadratics, which fail a test rather than hang."""

    opened: ClassVar[list] = []

    def __init__(self, topology, size, **options):
        super().__init__(peers.topology(topology, size))
        self.opened.append(self)
        self.options = QUIET | {"optimizer": sgd(0.2), "on_step": self._note} | options
        self.records, self.turns_taken = {}, 0

    def start(self, *members, model=Point, **changes):
        for me in members:
            self.add(me, make_setup(**self.options | changes), model, bowl(me), bowl_loss)
        return self

    def turn(self):
        self.turns_taken += 1
        assert self.turns_taken < 20_000, f"the peers {list(self.runs)} hang"
        super().turn()

    def turns(self, count):
        for _ in range(count):
            self.turn()

    def until(self, step, peer=0):
        while peer not in self.records or self.records[peer].step < step:
            self.turn()

    def neighbours(self, peer):
        return [self.names.index(name) for name in self.records[peer].neighbours]

    def _note(self, record):
        self.records[self.names.index(record.peer)] = record
