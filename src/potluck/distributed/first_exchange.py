"""Try a group of GPUs before relying on it. Between some consumer cards, NCCL hangs or loses the numbers."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

PATIENCE = 60.0  # Seconds. NCCL takes a few to start, and more with many machines.


def first_exchange(group: Any, wire: torch.device, rank: int, size: int) -> str | None:
    """Send a tensor from each worker to all. Returns what went wrong for this one, if anything did."""
    outcome: list[BaseException | str | None] = []

    def exchange() -> None:
        try:
            # A stream of its own, so that a kernel that never ends holds up no other work.
            on_cuda = wire.type == "cuda"
            if on_cuda:
                torch.cuda.set_device(wire)
            with torch.cuda.stream(torch.cuda.Stream(wire)) if on_cuda else contextlib.nullcontext():
                rows = torch.full((size, 1024), float(rank), device=wire)
                for source, row in enumerate(rows):
                    group.broadcast(row, source).wait()
                arrived = rows.cpu().eq(torch.arange(size, device="cpu")[:, None]).all()
            outcome.append(None if arrived else "delivered wrong numbers")
        except RuntimeError as error:
            outcome.append(error)

    within_patience(exchange)
    result = outcome[0] if outcome else f"did not answer in {PATIENCE:.0f} s"
    if isinstance(result, torch.OutOfMemoryError):
        raise result
    return f"failed ({result})" if isinstance(result, BaseException) else result


def within_patience(work: Callable[[], object]) -> None:
    """Work that takes longer is left to its thread."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(PATIENCE)
