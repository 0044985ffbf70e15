"""A small network with both quantized and fp32 state, and repeatable steps on it."""

import torch

from potluck.optim.agreement import Agreement, checked_step


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    layers = torch.nn.Linear(65, 70), torch.nn.Tanh(), torch.nn.Linear(70, 65)
    return torch.nn.Sequential(*layers).to(device, dtype)


def steps(model, optimizer, numbers):
    losses = []
    for number in numbers:
        x = torch.randn(64, 65, generator=torch.Generator().manual_seed(number)).to(model[0].weight)
        optimizer.zero_grad()
        loss = (model(x) - x).float().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.parameters(), b.parameters(), strict=True))


def checked_random_steps(optimizer, rng):
    """Four steps beside the reference, on gradients that may be sparse, missing or spread over decades."""
    total = Agreement()
    for _ in range(4):
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            spread = 10 ** (torch.rand(param.shape) * rng.choice([0, 3, 12]))
            grad = torch.randn(param.shape) / spread * (torch.rand(param.shape) < rng.choice([0.01, 1]))
            param.grad = grad.to(param) if rng.random() < 0.8 else None
        total += checked_step(optimizer)
    return total
