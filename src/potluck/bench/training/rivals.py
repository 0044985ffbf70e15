"""The rivals of `potluck.train`: a plain PyTorch loop, and as a program the same loop with DDP."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from potluck.bench.training.workloads import LossFn, Stopwatch, Workload, adamw, workload


def plain_loop(
    model: nn.Module, work: Workload, loss_fn: LossFn, steps: int, device: str, rank: int = 0, size: int = 1
) -> int:
    """Train, and return the optimizer's bytes. Batches are slices of tensors, which beats a DataLoader."""
    optimizer = adamw(list(model.parameters()))
    generator = torch.Generator().manual_seed(0)
    per_epoch = len(work.data) // work.batch_size
    losses = []
    for step in range(steps):
        if step % per_epoch == 0:
            batches = torch.randperm(len(work.data), generator=generator).split(work.batch_size)
        rows = batches[step % per_epoch]
        rows = rows[rank::size] if size > 1 else rows
        loss = loss_fn(model, [tensor[rows].to(device) for tensor in work.data.tensors])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values())


def main() -> None:
    orders = json.loads(sys.argv[1])
    devices, folder = orders["devices"], Path(orders["folder"])
    rank = int(os.environ["RANK"])
    if devices[rank] != "cpu":
        torch.cuda.set_device(devices[rank])
    dist.init_process_group("nccl" if "cpu" not in devices and len(set(devices)) == len(devices) else "gloo")
    work = workload(orders["workload"], on_gpu=devices[0] != "cpu")
    model = nn.parallel.DistributedDataParallel(work.model.to(devices[rank]))
    loss_fn = Stopwatch(work.loss_fn, folder, orders["slowdown"])
    held = plain_loop(model, work, loss_fn, orders["steps"], devices[rank], rank, len(devices))
    if rank == 0:
        (folder / "bytes").write_text(str(held))
    dist.barrier()
    os._exit(0)  # gloo's threads now and then abort an interpreter that shuts down in order


if __name__ == "__main__":
    main()
