"""Values as JSON can hold them."""

import math
from typing import Any


def finite(item: Any) -> Any:
    """With None for each NaN and infinity, which JSON lacks.

    >>> finite({"losses": (2.5, math.inf)})
    {'losses': [2.5, None]}
    """
    if isinstance(item, dict):
        return {key: finite(each) for key, each in item.items()}
    if isinstance(item, list | tuple):
        return list(map(finite, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item
