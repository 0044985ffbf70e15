"""Train a small network on one replica, on two, and on every GPU, then predict with it."""

import math
import sys
from statistics import mean

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import potluck

STEPS = 100


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))


def loss_fn(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    inputs, targets = batch
    return functional.mse_loss(model(inputs), targets)


def every_gpu() -> list[str]:
    """CUDA's cards, then the real Vulkan ones of any other model. A card that both see is listed twice."""
    gpus = [device for device in potluck.list_devices() if device.type not in ("cpu", "software")]
    cuda_names = {device.name for device in gpus if device.kind == "cuda"}
    return [device.id for device in gpus if device.kind == "cuda" or device.name not in cuda_names]


def check(promise: str, kept: bool) -> bool:
    print(f"{'PASS' if kept else 'FAIL'}  {promise}")
    return kept


def main() -> int:
    torch.manual_seed(0)
    inputs = torch.randn(128, 4)
    data = TensorDataset(inputs, inputs @ torch.randn(4, 2) + 0.1 * torch.randn(128, 2))
    default_device = torch.get_default_device()
    gpus = every_gpu()

    checks, final_losses = [], []
    for replicas, devices in ((1, 1), (2, 2), (len(gpus), gpus) if len(gpus) >= 2 else (4, ["cpu"] * 4)):
        print(f"\nTraining on {replicas} replica{'s' * (replicas > 1)}")
        result = potluck.train(
            network,
            data,
            loss_fn,
            devices=devices,
            batch_size=replicas,
            shares=[1] * replicas,  # one sample a replica a step
            steps=STEPS,
            lr=5e-3,
            max_norm=5,
            verbose=25,
        )
        history = result.loss_history
        first, last = mean(history[: STEPS // 3]), mean(history[-(STEPS // 3) :])
        final_losses.append(last)
        checks += [
            check(f"the history has {STEPS} losses", len(history) == STEPS),
            check("every loss is finite", all(map(math.isfinite, history))),
            check(f"the last third's loss, {last:.3f}, is below the first's, {first:.3f}", last < first),
        ]

    with torch.no_grad():
        predictions = result.model(inputs[:3])
    print(f"\nPredictions for three samples:\n{predictions}\nTheir targets:\n{data[:3][1]}\n")
    one, two = final_losses[:2]
    checks += [
        check(f"2 replicas end at {two:.3f}, within 1.5 times the {one:.3f} of 1", two <= 1.5 * one),
        check("the default device is unchanged", torch.get_default_device() == default_device),
        check("the predictions are finite", bool(predictions.isfinite().all())),
    ]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
