"""Run by torchrun on three processes: `spread_job.py FOLDER CASE...`. Each rank saves what each case gave."""

import functools
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from training.stages import small_models
from training.stages.small_models import Stack, next_token, tokens

import potluck
from potluck.backends.torch import cpu

SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5)
COMMON = {"batch_size": 4, "steps": 2, "optimizer": SGD, "verbose": False}
THREE = {"replicas": "cpu+cpu+cpu", "shares": [1, 1, 1]}


def largest(model, batch):
    return {"largest": model(batch).amax(-1).mean()}


def job(case):
    """The model, data and loss, the options of any layout, and the layout."""
    stack = Stack(2), tokens(), next_token
    checked = COMMON | {"max_norm": 0.05, "eval_data": tokens(4), "metrics": largest}
    match case.split():
        case ["tied"]:
            return stack, checked, THREE | {"micro_batch_size": 1}
        case ["together"]:
            return stack, checked, {"replicas": "cpu,cpu+cpu", "shares": [[1], [2, 1]]}
        case ["lists"]:
            return stack, COMMON, {"replicas": "cpu+cpu,cpu,cpu"}
        case ["vulkan"]:
            options = checked | {"optimizer": None, "patience": 2, "eval_every": 1}
            return stack, options, THREE | {"replicas": "vulkan:0+cpu+vulkan:0"}
        case ["cuda"]:
            return stack, checked, THREE | {"replicas": "cuda:0+cpu+cuda:0"}
        case ["norms"]:
            torch.manual_seed(0)
            layers = [nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh()) for _ in range(3)]
            parts = (
                nn.Sequential(*layers),
                list(torch.randn(16, 6)),
                lambda m, x: functional.mse_loss(m(x), x),
            )
            return parts, COMMON | {"batch_size": 8}, THREE
        case ["chosen"]:  # Its weights and gradients take 4 MiB.
            return (Stack(4, 128, 0.0), *stack[1:]), COMMON, {"devices": "cpu", "memory": "4MiB"}
        case ["resumed"]:  # Wide enough for 4-bit state.
            return (Stack(2, 48), *stack[1:]), COMMON | {"optimizer": None, "lr": 0.01}, THREE
        case [name, *lora]:
            options = COMMON | {"batch_size": 16, "shuffle": False}
            return small_models.job(name, bool(lora)), options, THREE | {"micro_batch_size": 4}


def failing(folder, rank, fault):
    """The middle stage fails in the third step, while the others are sending to it."""

    def fail(self):
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise RuntimeError("A kernel failed.")

    class Unreadable(list):
        broken = False

        def __getitem__(self, index):
            if self.broken:
                raise OSError("The disk failed.")
            return super().__getitem__(index)

    def on_step(record):
        if record.step == 2 and rank == 1:
            data.broken = fault == "unreadable"
            if not data.broken:
                patch.start()

    data, patch = Unreadable(tokens()), mock.patch.object(cpu._Call, "__call__", fail)
    options = COMMON | THREE | {"steps": 4, "checkpoint_dir": folder / fault, "on_step": on_step}
    try:
        potluck.train(Stack(2), data, next_token, **options)
    except Exception as error:
        return str(error), len(error.result.loss_history)
    finally:
        patch.stop()


def main(folder, cases):
    rank = int(os.environ["RANK"])
    for case in cases:
        if case == "killed":  # Or torchrun would end the others, whether or not they hang.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if case in ("killed", "raises", "unreadable"):
            outcome = failing(folder, rank, case)
        else:
            parts, options, layout = job(case)
            saving = {"checkpoint_dir": folder / case} if case == "resumed" else {}
            outcome = potluck.train(*parts, **options, **layout, **saving)
            outcome = {"weights": outcome.model.state_dict(), **vars(outcome), "model": None}
        torch.save(outcome, folder / f"{case}-{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
