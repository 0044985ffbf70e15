import random

import pytest

from potluck.devices.shares import check_shares, divide
from potluck.devices.sizes import format_size, parse_size


@pytest.mark.parametrize("case", range(5))
def test_parts_sum_to_the_count_and_stay_within_one_of_their_shares(case):
    rng = random.Random(case)
    for _ in range(200):
        count = rng.choice([0, 1, rng.randrange(100), 2**40 + 1])
        shares = [rng.choice([0, 1, 3, rng.random()]) for _ in range(rng.randrange(6))] + [0.1]
        parts = divide(count, shares)
        assert sum(parts) == count
        for part, share in zip(parts, shares, strict=True):
            assert abs(part - count * share / sum(shares)) < 1
            assert share or not part


def test_shares_come_as_a_list_or_as_text():
    assert check_shares([3, 1], 2) == check_shares("3, 1", 2) == (3.0, 1.0)


@pytest.mark.parametrize("shares", [[1], [1, -1], [0, 0], [1, float("nan")], "fast", 3, [[1], [2]]])
def test_wrong_shares_are_named(shares):
    with pytest.raises((ValueError, TypeError), match="shares"):
        check_shares(shares, 2)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (7, 7),
        ("7", 7),
        ("300MiB", 300 << 20),
        (" 1.5 gb", 1_500_000_000),
        ("8G", 8 << 30),
        ("512m", 512 << 20),
        ("1.5Gi", 3 << 29),
    ],
)
def test_sizes_are_read(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", [-1, "", "3 pints", "MiB", 1.5, True])
def test_a_wrong_size_is_named(text):
    with pytest.raises((ValueError, TypeError), match="300MiB"):
        parse_size(text)


def test_sizes_are_written():
    assert [format_size(size) for size in (5, 1536, 3 << 30)] == ["5 B", "1.5 KiB", "3.0 GiB"]
