"""A user's script, for torchrun. Each process builds other weights, and writes what it ends with."""

import os
import signal
import sys
from pathlib import Path

import torch
from training import toy_models as toy

import potluck

OPTIONS = {"batch_size": 7, "steps": 8, "scheduler": toy.decay, "max_norm": 0.5}


def main(folder, devices, crash_at):
    rank = int(os.environ["RANK"])
    model = toy.convolutional()
    model[-1].bias.data += rank

    def on_step(record):
        if record.step == int(crash_at) and rank == 1 and not (folder / "crashed").exists():
            (folder / "crashed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    # Machines need not share a disk.
    checkpoints = folder / f"machine-{os.environ['GROUP_RANK']}"
    options = {"devices": devices, "shuffle": False, "optimizer": potluck.AdamW4bit, **OPTIONS}
    first = potluck.train(
        model,
        toy.images(),
        toy.masked_error,
        checkpoint_dir=checkpoints,
        checkpoint_every=2,
        on_step=on_step,
        **options,
    )
    second = potluck.train(model, toy.images(), toy.masked_error, **options)
    ends = [(r.model.state_dict(), r.loss_history, r.resumed_from, len(r.devices)) for r in (first, second)]
    torch.save(ends, folder / f"rank-{rank}.pt")


def check(folder, size, resumed_from, tolerance=1e-10):
    model = toy.convolutional()
    expected = toy.plain_loop(model, toy.images(), toy.masked_error, optimizer=potluck.AdamW4bit, **OPTIONS)
    ends = [torch.load(folder / f"rank-{rank}.pt") for rank in range(size)]
    torch.testing.assert_close(ends, [ends[0]] * size, rtol=0, atol=0)
    assert [end[2:] for end in ends[0]] == [(resumed_from, size), (0, size)]
    for weights, losses, _, _ in ends[0]:
        model.load_state_dict(weights)
        toy.assert_same(model, losses, expected, tolerance)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
