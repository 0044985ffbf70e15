"""`replicas=`: groups of devices, each of which holds one copy of a model between them."""

from collections.abc import Sequence
from typing import Any

from potluck.devices.listing import resolve_devices


def replica_devices(replicas: Any, here: bool = True) -> list[list[str]]:
    """From lists of devices, or from a string. Unless they are all `here`, some may be other machines'.

    >>> replica_devices("cpu+cpu,cpu")
    [['cpu', 'cpu'], ['cpu']]
    """
    if isinstance(replicas, str):
        replicas = [group.split("+") for group in replicas.split(",")]
    example = 'such as [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]], or "auto"'
    if not isinstance(replicas, list | tuple):
        raise TypeError(f"replicas must be a list of lists of devices, {example}, not {replicas!r}.")
    if not replicas or any(isinstance(group, list | tuple) and not group for group in replicas):
        raise ValueError(
            f"replicas={replicas!r} has no device in it, or in one replica. Give lists, {example}."
        )
    return [resolve_devices(group, vulkan=True, here=here) for group in replicas]


def is_nested(option: Any) -> bool:
    return isinstance(option, list | tuple) and any(isinstance(entry, list | tuple) for entry in option)


def by_replica(option: Any, groups: Sequence[Sequence[str]], name: str) -> list[Any]:
    """A flat option applies within every replica. A nested one has an entry for each."""
    if not is_nested(option):
        return [option] * len(groups)
    if len(option) != len(groups):
        raise ValueError(
            f"{name} has {len(option)} lists for {len(groups)} replicas. Nest it as replicas is."
        )
    return list(option)
