"""The lengths to pad to, for a device that prepares each new shape."""


def rounded_length(length: int, limit: int | None = None) -> int:
    """One of four lengths an octave, or a multiple of 16. The rounding stops at `limit`.

    >>> [rounded_length(length) for length in (3, 16, 100, 129, 512)], rounded_length(129, limit=140)
    ([16, 16, 112, 160, 512], 140)
    """
    step = 1 << max(4, length.bit_length() - 3)
    rounded = -(-length // step) * step
    return rounded if limit is None else max(length, min(rounded, limit))
