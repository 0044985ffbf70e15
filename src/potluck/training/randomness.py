"""Random state as a function of the seed and the place in the run, so that any layout can recreate it."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from potluck.devices.eager import torch_device
from potluck.devices.generators import fork_rng, rng_state

_UNUSED = 624  # The position in a Mersenne Twister's state that seeding leaves.


def derive_seed(*key: int | str) -> int:
    """64 bits that depend on the key alone, in every process and release."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def reseed(*key: int | str, device: torch.device | None = None) -> int:
    """Seed the global generators of Python, NumPy, torch and `device`, if that is a GPU. Gives the seed."""
    seed = derive_seed(*key)
    random.seed(seed)
    # torch's CPU generator reads the low half. Given the same half, NumPy would draw the same numbers.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    return seed


def has_drawn(device: torch.device) -> bool:
    """Whether any of those generators has been used since it was last seeded."""
    numpy: Any = np.random.get_state()
    if {random.getstate()[1][-1], numpy[2]} != {_UNUSED}:
        return True
    if device.type == "cuda" and torch.cuda.default_generators[device.index].get_offset():
        return True
    state, twin = rng_state(), torch.Generator()
    return not state.equal(twin.manual_seed(twin.set_state(state).initial_seed()).get_state())


@contextmanager
def preserved_randomness(device: torch.device | None = None) -> Iterator[None]:
    """Put back on exit whatever `reseed` changes."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    try:
        with fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def working_on(device: str) -> Iterator[None]:
    """Make `device` the current one, and leave the caller's random state as it was."""
    place = torch_device(device)
    with preserved_randomness(place), torch.cuda.device(place.index if place.type == "cuda" else -1):
        yield
