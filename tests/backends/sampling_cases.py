"""Scores, settings and seeds on which every kernel of `sample` must give the reference's tokens."""

import itertools

import torch

INF = torch.inf
# Temperature, top-k, top-p and min-p.
SETTINGS = [
    (0, 0, 1, 0),
    (0, 5, 0.5, 0.1),
    (1, 0, 1, 0),
    (0.7, 1, 1, 0),
    (1, 3, 1, 0),
    (0.8, 50, 0.9, 0),
    (3, 700, 0.6, 0),
    (1, 1e9, 1, 0),
    (1, 0, 0.9, 0),
    (2, 0, 0.03, 0),
    (1, 0, 0, 0),
    (1, 0, 1, 0.3),
    (1, 0, 1, 1),
    (1.5, 20, 0.7, 0.2),
    (1e-3, 0, 0.9, 0),
    (1e-37, 4, 0.9, 0),
    (1e4, 7, 0.8, 0),
]


def kinds_of_scores(vocabulary, generator):
    def normal():
        return torch.randn(vocabulary, generator=generator)

    def with_one(value):
        return normal().index_fill(0, torch.randint(vocabulary, (1,), generator=generator), value)

    return {
        "flat": normal(),
        "peaked": normal() * 6 - 40,
        "tied": normal().round(),  # With both zeros.
        "up to zero": (normal() - 2).clamp(max=0),
        "equal": torch.full((vocabulary,), -3.0),
        "rising": normal().sort().values,
        "of all sizes": -(normal() * 2.5).exp(),
        "mostly banned": torch.where(with_one(9) > 2.5, normal(), -INF),
        "all banned": torch.full((vocabulary,), -INF),
        "infinite": with_one(INF),
        "nan": with_one(torch.nan),
    }


def cases(vocabulary, dtype=torch.float32, rows=None, seed=0):
    """Every kind of scores with every setting, or so many `rows` of those, in random order."""
    generator = torch.Generator().manual_seed(seed + vocabulary)
    pairs = list(itertools.product(kinds_of_scores(vocabulary, generator).values(), SETTINGS))
    chosen = [pairs[i] for i in torch.randperm(len(pairs), generator=generator)[:rows]]
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(chosen),), generator=generator)
    scores, settings = zip(*chosen, strict=True)
    return torch.stack(scores).to(dtype), torch.tensor(settings, dtype=torch.float32), seeds


def penalty_case(vocabulary, dtype, listed=1100):
    """Arguments of `penalize`. One row's latest token is in its table, and another's is not."""
    torch.manual_seed(vocabulary)
    tokens = torch.stack([torch.randperm(vocabulary)[:listed] for _ in range(3)])
    latest = torch.stack([tokens[0, 0], tokens[1, -1], tokens[2, 5]])
    tokens[1:, -50:] = vocabulary
    amounts = torch.stack(
        [torch.randint(3, (3, listed)) + torch.randint(2, (3, listed)) / 4, torch.randn(3, listed)], 1
    )
    amounts[2, 1, 7] = -torch.inf
    penalties = torch.tensor([[1.3, 0.5, 0.2, 1.0], [0.8, -0.4, 0.1, 1.0], [2.0, 0.3, 0.0, 0.25]])
    return torch.randn(3, vocabulary).to(dtype), latest, penalties, tokens, amounts
