"""Round sequence lengths up to a few values, so that batches have few distinct shapes."""


def rounded_length(length: int, limit: int | None = None) -> int:
    """Up to a multiple of 16, with four lengths between two powers of two, but not beyond `limit`.

    >>> [rounded_length(length) for length in (3, 16, 100, 129, 512)], rounded_length(129, limit=140)
    ([16, 16, 112, 160, 512], 140)
    """
    step = 1 << max(4, length.bit_length() - 3)
    rounded = -(-length // step) * step
    return rounded if limit is None else max(length, min(rounded, limit))
