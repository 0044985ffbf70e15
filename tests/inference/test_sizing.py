"""A server's chunk follows its device's settled speed, and not that of its first runs."""

import itertools

import pytest

from potluck.inference.serving.sizing import fastest


@pytest.mark.parametrize(
    ("times", "on_gpu", "expected", "runs"),
    [
        ([9, 1.5, 0.2, 0.1, 0.04, 0.03], True, 0.04, 5),  # It compiles, records, and raises its clock.
        ([0.01, 0.005], True, 0.01, 1),
        ([9, 3, 2, 1], True, 2, 3),  # A slow card is not kept waiting.
        ([0.3, 0.06], True, 0.06, 19),
        ([0.3, 0.2, 0.1], False, 0.2, 2),
        ([5, 4], False, 5, 1),
    ],
)
def test_a_chunk_is_timed_until_it_is_quick_enough_or_has_settled(times, on_gpu, expected, runs):
    coming, taken = itertools.chain(times, itertools.repeat(times[-1])), []
    assert fastest(lambda: taken.append(next(coming)) or taken[-1], on_gpu, enough=0.05) == expected
    assert len(taken) == runs
