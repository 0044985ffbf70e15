"""How much memory each of several workers may count on, where some share a card or the host's memory."""

from collections.abc import Callable, Sequence
from functools import partial

from potluck.devices.listing import free_bytes, in_host_memory, same_card, set_aside
from potluck.system.host import total_memory


def capacities(devices: Sequence[str], limits: Sequence[int | None]) -> list[int]:
    """For inference, where the CPU's weights are mostly the model's own tensors, and take memory already."""
    return [
        capacity(device, devices, limits, total_memory()) if limit is None else limit
        for device, limit in zip(devices, limits, strict=True)
    ]


def capacity(device: str, devices: Sequence[str], limits: Sequence[int | None], host: int) -> int:
    """Workers with no limit have equal parts of what the others' limits leave. The CPU has `host` bytes."""

    def part(size: int, shares_it: Callable[[str], bool]) -> int:
        given = [limit for other, limit in zip(devices, limits, strict=True) if shares_it(other)]
        return max(0, size - sum(filter(None, given))) // given.count(None)

    own = part(host if device == "cpu" else free_bytes(device), partial(same_card, device))
    if not in_host_memory(device):
        return own
    return min(own, part(host, in_host_memory) + part(set_aside(device), partial(same_card, device)))
