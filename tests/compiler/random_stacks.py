"""Seeded models of repeated layers, with all that could go wrong at a layer's edges."""

import random

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 8


def _attention(layer, x, shared):
    q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in layer.wide(x).chunk(3, -1))
    return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def _leaving(layer, x, shared):
    shared["leaving"].append((x * 2)[:, :, ::2].transpose(0, 1))
    return x


def _skip(layer, x, shared):
    shared["earlier"].append(x)
    return x + 0.5 * shared["earlier"][-3]


def _averaging(layer, x, shared):
    layer.average.mul_(0.5).add_(x.detach().mean((0, 1)))
    return x + layer.average


def _writing(layer, x, shared):
    x = x * 1.5
    x[:, 0] += layer.linear.bias
    return x


def _tail(layer, x, shared):
    """At some lengths the slice is empty, or all, and the block then has less to do."""
    return torch.cat([x[:, 3:] * 0.5, x[:, :3]], 1)


# Each takes the layer, activations of (batch, length, WIDTH), and what all layers share.
PARTS = {
    "attention": _attention,
    "leaving": _leaving,
    "skip": _skip,
    "averaging": _averaging,
    "writing": _writing,
    "tail": _tail,
    "tied": lambda layer, x, shared: x + x @ shared["tied"].T,
    "own weight again": lambda layer, x, shared: x + x @ layer.linear.weight,
    "first input": lambda layer, x, shared: x * shared["earlier"][0].sigmoid(),
    "positions": lambda layer, x, shared: x + torch.arange(x.shape[1])[:, None].cos() / x.shape[1],
    "transposed": lambda layer, x, shared: (x.transpose(0, 1).contiguous() * 0.9).transpose(0, 1),
    "halves": lambda layer, x, shared: torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1),
    "broadcast": lambda layer, x, shared: x + x.mean(1, keepdim=True).expand_as(x),
    "layer norm": lambda layer, x, shared: layer.norm(x),
    "batch norm": lambda layer, x, shared: layer.batch_norm(x.transpose(1, 2)).transpose(1, 2),
    "dropout": lambda layer, x, shared: F.dropout(x, 0.2, layer.training),
    "own number": lambda layer, x, shared: x * (1 + layer.index // 4 / 8),
    "gated": lambda layer, x, shared: x * F.silu(layer.wide(x)[..., :WIDTH]),
}
ON_THE_CPU = {"fallback": lambda layer, x, shared: x + torch.special.i0e(x)}


class Layer(nn.Module):
    def __init__(self, index, parts):
        super().__init__()
        self.index, self.parts = index, parts
        self.linear, self.wide = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.norm, self.batch_norm = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.register_buffer("average", torch.randn(WIDTH))

    def forward(self, x, shared):
        x = x + (self.linear(x).tanh() * 0.7 + 0.1).sin()
        for name in self.parts:
            x = (PARTS | ON_THE_CPU)[name](self, x, shared)
        return x.tanh() * 1.1


class Stack(nn.Module):
    """One kind of layer or two in turn. A layer may run twice, and some have frozen weights."""

    def __init__(self, seed, also=()):
        super().__init__()
        torch.manual_seed(seed)
        draw = random.Random(seed)
        kinds = [
            [*draw.sample(list(PARTS), draw.randint(3, 5)), *also] for _ in range(draw.choice((1, 1, 2)))
        ]
        layers = [Layer(index, kinds[index % len(kinds)]) for index in range(draw.randint(8, 10))]
        if draw.random() < 0.3:
            layers[4:6] = layers[2:4]
        if draw.random() < 0.3:
            layers[0].requires_grad_(False)
        self.layers, self.tied = nn.ModuleList(layers), nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        shared = {"tied": self.tied, "earlier": [x, x], "leaving": []}
        for layer in self.layers:
            x = layer(x, shared)
        return x, *shared["leaving"]


def loss(model, x):
    return sum(output.sin().square().mean() for output in model(x))
