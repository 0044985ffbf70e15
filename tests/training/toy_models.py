"""Small problems, and the plain PyTorch loop that every layout must equal."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate


def seeded(build, dtype=torch.float64):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return build().to(dtype)


def mlp(width=8, dtype=torch.float64):
    return seeded(
        lambda: nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 2)),
        dtype,
    )


def points(count=23, dtype=torch.float64, shape=(4,)):
    inputs = torch.randn(count, *shape, generator=torch.Generator().manual_seed(count), dtype=torch.float64)
    return TensorDataset(inputs.to(dtype), inputs.flatten(1)[:, :2].sin().to(dtype))


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def masked_error(model, batch):
    """A mean over the positive targets. It is NaN times 0 where there are none."""
    kept = batch[1] > 0
    return ((model(batch[0]) - batch[1]) ** 2 * kept).sum() / kept.sum() * kept.sum(), kept.sum()


def convolutional(dtype=torch.float64):
    return seeded(
        lambda: nn.Sequential(
            nn.Conv2d(2, 3, 2, bias=False),
            nn.BatchNorm2d(3),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(12, 5, bias=False),
            nn.BatchNorm1d(5, momentum=None, affine=False),
            nn.Linear(5, 2),
        ),
        dtype,
    )


def images(count=23, dtype=torch.float64):
    return points(count, dtype, (2, 3, 3))


class Branching(nn.Module):
    """Tied, frozen and idle parameters, and one that only some samples use."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.rare, self.idle, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        hidden = self.frozen(self.tied(self.first(x).tanh()))
        chosen = x[:, :1] > 0.9
        if chosen.any():
            hidden = hidden + chosen * self.rare(hidden)
        return self.last(hidden)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def decay(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)


def plain_loop(
    model,
    data,
    loss_fn,
    *,
    batch_size,
    optimizer,
    steps=None,
    epochs=None,
    scheduler=None,
    max_norm=None,
    collate_fn=default_collate,
):
    """The trained model and the losses, for shuffle=False. Nothing here comes from potluck."""
    model = copy.deepcopy(model).train()
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = optimizer(parameters)
    scheduler = scheduler and scheduler(optimizer)
    end = steps * batch_size if steps else epochs * len(data)
    losses = []
    for start in range(0, end, batch_size):
        loss = loss_fn(
            model, collate_fn([data[i % len(data)] for i in range(start, min(end, start + batch_size))])
        )
        loss = loss[0] / loss[1] if isinstance(loss, tuple) else loss
        optimizer.zero_grad()
        loss.backward()
        if max_norm:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return model.eval(), losses


def assert_same(model, losses, expected, tolerance=1e-10):
    torch.testing.assert_close(
        torch.tensor(losses, dtype=torch.float64),
        torch.tensor(expected[1], dtype=torch.float64),
        rtol=0,
        atol=tolerance,
    )
    torch.testing.assert_close(model.state_dict(), expected[0].state_dict(), rtol=0, atol=tolerance)
