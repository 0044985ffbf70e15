"""The numbers that keys give are uniform and independent."""

import torch

from potluck.compiler.trace.draws import Draws

LIMIT = 5.5  # Standard deviations. Chance exceeds it once in 26 million.


def largest_correlation(rows):
    """Between any two rows, in standard deviations."""
    correlations = torch.corrcoef(rows.double()).fill_diagonal_(0)
    return correlations.abs().max() * rows.shape[1] ** 0.5


def test_draws_and_rows_and_seeds_are_independent():
    passes = [Draws(torch.tensor(seed)) for seed in range(4)]
    numbers = torch.stack([draws.uniform((8, 32, 64)) for draws in passes for _ in range(8)])
    assert largest_correlation(numbers.flatten(0, 1).flatten(1)) < LIMIT
    for axis in range(4):
        rows = numbers.movedim(axis, 0).flatten(1)
        assert largest_correlation(rows) < LIMIT
        assert largest_correlation(rows < 0.1) < LIMIT
    expected = numbers.numel() / 256
    assert (numbers.histc(256, 0, 1) - expected).abs().max() < LIMIT * expected**0.5


def test_keys_vary_in_every_bit():
    draws = Draws(torch.tensor(0))
    keys = torch.stack([draws.keys((300, 1)) for _ in range(300)])
    assert keys.unique().numel() == keys.numel()
    for line in keys[0], keys[:, 0]:
        ones = (line[:, None] >> torch.arange(64) & 1).float().mean(0)
        assert (ones - 0.5).abs().max() < 0.15
