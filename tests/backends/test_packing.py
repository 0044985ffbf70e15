"""Tensors that are alive together never share memory, however tightly they are packed."""

import itertools
import random

import pytest

from potluck.backends.allocate import allocate
from potluck.backends.interface import Temporary
from potluck.backends.packing import pack


@pytest.mark.parametrize("largest", [1 << 62, 1100])
def test_spots_are_aligned_within_blocks_apart_and_take_less_than_in_order_of_birth(largest):
    draw, ours, theirs = random.Random(0), 0, 0
    for _ in range(20):
        firsts = [draw.randrange(30) for _ in range(60)]
        lives = [Temporary(draw.choice([0, 5, 100, 300, 1000]), at, at + draw.randrange(8)) for at in firsts]
        spots, blocks = pack(lives, 16, largest)
        for life, spot in zip(lives, spots, strict=True):
            assert spot.nbytes == life.nbytes and spot.offset % 16 == 0
            assert spot.offset + spot.nbytes <= blocks[spot.block] <= largest
        for (a, at), (b, other) in itertools.combinations(zip(lives, spots, strict=True), 2):
            if a.first <= b.last and b.first <= a.last and at.block == other.block and a.nbytes and b.nbytes:
                assert at.offset + at.nbytes <= other.offset or other.offset + other.nbytes <= at.offset
        ours, theirs = ours + sum(blocks), theirs + sum(allocate(lives, 16, largest)[1])
    assert ours < theirs
