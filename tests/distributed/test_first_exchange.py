"""Workers go on by gloo where NCCL fails. NCCL needs two GPUs, so a gloo group with a fault stands in."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from potluck import torch_private
from potluck.distributed import first_exchange
from potluck.distributed.process_group import ProcessGroup

LOOPBACK = {"hostname": "127.0.0.1"}


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        pytest.param("hangs", "did not answer", marks=pytest.mark.slow),
        ("loses", "delivered wrong numbers"),
        ("raises", "failed (unhandled system error)"),
        (None, None),
    ],
)
def test_a_fault_that_one_worker_meets_moves_all_to_gloo_with_a_warning(monkeypatch, fault, said):
    aborted = threading.Event()

    class Faulty:
        def __init__(self, store, rank, size, limit):
            self.rank, self.abort = rank, aborted.set
            self.real = dist.ProcessGroupGloo(store, rank, size, torch_private.gloo_options(LOOPBACK, limit))

        def broadcast(self, tensor, source):
            self.real.broadcast(tensor.clone() if fault == "loses" and self.rank else tensor, source).wait()
            if fault == "raises" and self.rank == source == 1:
                raise RuntimeError("unhandled system error")
            return SimpleNamespace(
                wait=aborted.wait if fault == "hangs" and self.rank == source == 1 else int
            )

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Faulty, raising=False)
    monkeypatch.setattr(torch_private, "nccl_options", lambda limit: limit)
    monkeypatch.setattr(first_exchange, "PATIENCE", 2 if fault == "hangs" else 60)
    store = dist.HashStore()

    def work(rank):
        group, total = ProcessGroup(rank, 2), torch.full((3,), rank + 1.0)
        group.connect(store, LOOPBACK, 60, "cpu", lanes=2)
        if fault:
            group.wait([group.reduce(total, 0)])
            group.wait([group.broadcast(total, 0)])
        return group, total

    with warnings.catch_warnings(record=True) as seen, ThreadPoolExecutor(2) as threads:
        warnings.simplefilter("always")
        results = list(threads.map(work, range(2)))
    assert aborted.is_set() == bool(fault) and len(seen) == 2 * bool(fault)
    assert all(f"NCCL {said}" in str(each.message) for each in seen)
    for group, total in results:
        assert (group._nccl is None) == bool(fault)
        assert not fault or total.tolist() == [3, 3, 3]
