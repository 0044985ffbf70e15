import random

import pytest

from potluck.inference.generation.kv_cache import PagePool
from potluck.ir.attention import PAGE


@pytest.mark.parametrize("seed", range(8))
def test_a_lease_finds_only_its_own_tokens_and_no_page_is_lost(seed):
    choices, pool = random.Random(seed), PagePool(12)
    slots = {}  # Each with the whole text up to its token, which is what a key depends on.
    texts, running, found = [[0]], [], 0

    def slot(lease, position):
        return lease.numbers[position // PAGE] * PAGE + position % PAGE

    for _ in range(150):
        if running and choices.random() < 0.45:
            lease, _ = running.pop(choices.randrange(len(running)))
            pool.release(lease, keep=choices.random() < 0.9)
            continue
        earlier = choices.choice(texts[-3:])[: choices.choice([0, 40, 64, 100, 150])]
        tokens = earlier + [choices.randrange(2) for _ in range(choices.randint(1, 80))]
        if lease := pool.lease(tokens[:-1], len(tokens) + choices.randrange(70), 0):
            found += lease.recorded
            for position in range(lease.recorded, len(tokens)):
                slots[slot(lease, position)] = tokens[: position + 1]
            lease.record(tokens, len(tokens))
            running.append((lease, tokens))
            texts.append(tokens)
        for lease, tokens in running:
            assert 0 not in lease.numbers
            assert all(slots[slot(lease, i)] == tokens[: i + 1] for i in range(len(tokens)))
    for lease, _ in running:
        pool.release(lease)
    assert found > 10 * PAGE
    assert sorted(pool.lease([7], 11 * PAGE, 0).numbers) == list(range(1, 12))
    assert pool.lease([8], 1, 0) is None
