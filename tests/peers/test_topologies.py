import math
import random

import numpy as np
import pytest
import torch

from potluck import peers
from potluck.peers.algorithm.repair import plan_repair
from potluck.peers.algorithm.topologies import spanning_tree

NAMES = ["ring", "complete", "star", "torus", "exponential", "random"]


@pytest.mark.parametrize("name", NAMES)
def test_every_named_topology_has_metropolis_weights_and_a_gap(name):
    for size in (1, 2, 3, 4, 7, 12, 16):
        graph = peers.topology(name, size)
        degrees = [len(neighbours) for neighbours in graph.neighbours]
        assert torch.allclose(graph.weights.sum(1), torch.ones(size, dtype=torch.float64), atol=1e-14)
        for i, neighbours in enumerate(graph.neighbours):
            assert all(graph.weights[i, j] == 1 / (1 + max(degrees[i], degrees[j])) for j in neighbours)
        assert graph.spectral_gap == pytest.approx(1 - np.linalg.norm(graph.weights.numpy() - 1 / size, 2))


def test_the_shapes_are_the_named_ones():
    assert peers.topology("ring", 5).neighbours[0] == (1, 4)
    assert peers.topology("complete", 4).neighbours[1] == (0, 2, 3)
    assert peers.topology("torus", 12).neighbours[5] == (1, 4, 6, 9)
    assert peers.topology("exponential", 16).neighbours[0] == (1, 2, 4, 8, 12, 14, 15)


@pytest.mark.parametrize("size", [8, 16, 64])
def test_a_rings_gap_is_the_closed_form(size):
    assert peers.topology("ring", size).spectral_gap == pytest.approx(
        2 / 3 * (1 - math.cos(2 * math.pi / size))
    )


def test_a_random_topology_depends_on_its_seed_alone():
    drawn = [peers.topology("random", 16, seed=seed).neighbours for seed in (0, 0, 1)]
    assert drawn[0] == drawn[1] != drawn[2]


def test_edges_and_matrices_are_taken_in_any_container():
    matrix = [[0.75, 0.25], [0.25, 0.75]]
    for given in (matrix, np.array(matrix), torch.tensor(matrix)):
        assert peers.topology(given).weights.tolist() == matrix
    for given in ([(0, 1), (1, 2)], {(1, 0), (2, 1)}, np.array([[0, 1], [1, 2], [2, 1]])):
        assert peers.topology(given, 3).neighbours == ((1,), (0, 2), (1,))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (([(0, 1), (2, 3)],), "disconnected: peer 0 is not connected to 2, 3"),
        (([(0, 1)], 3), "disconnected"),
        ((torch.eye(3),), "disconnected"),
        (([[0.5, 0.5], [0.4, 0.6]],), "not symmetric"),
        (([[0.5, 0.4], [0.4, 0.5]],), "not doubly stochastic: row 0 sums to 0.9"),
        (([[1.5, -0.5], [-0.5, 1.5]],), "not negative"),
        (([[math.nan, 0.5], [0.5, 0.5]],), "finite"),
        (([[0.0, 1.0], [1.0, 0.0]],), "periodic"),
        (([[0.5, 0.5, 0.0], [0.5, 0.5, 0.0]],), "square"),
        (([(0, 0)],), "itself"),
        (([(0, 5)], 3), "out of range"),
        (("mesh", 4), "no topology named 'mesh'"),
        (("ring",), "how many"),
        (("ring", 0), "at least one"),
        ((peers.topology("ring", 3), 4), "has 3 peers, but there are 4"),
    ],
)
def test_a_bad_topology_is_refused_with_the_reason(arguments, reason):
    with pytest.raises(ValueError, match=reason):
        peers.topology(*arguments)


@pytest.mark.parametrize("name", NAMES)
def test_repairs_are_mutual_and_connect_any_survivors(name):
    draw = random.Random(0)
    for _ in range(60):
        size = draw.randint(2, 16)
        neighbours = peers.topology(name, size, seed=size).neighbours
        down = set(draw.sample(range(size), draw.randrange(size)))
        links = {
            peer: set(neighbours[peer]) - down | plan_repair(neighbours, peer, down).bridges
            for peer in set(range(size)) - down
        }
        assert all(peer in links[other] for peer in links for other in links[peer])
        assert spanning_tree(links, min(links)).keys() == links.keys()
