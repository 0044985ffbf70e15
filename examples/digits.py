"""A convolutional network with BatchNorm learns handwritten digits on two workers with unequal shares.

The images are scikit-learn's copy of E. Alpaydin and C. Kaynak's set: pip install scikit-learn.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import potluck


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
held_out = torch.arange(len(images)) % 5 == 0

result = potluck.train(
    network,
    TensorDataset(images[~held_out], labels[~held_out]),
    lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
    devices=2,
    shares=[3, 1],  # 48 and 16 images, normalised together as 64
    batch_size=64,
    epochs=5,
    lr=3e-3,
    eval_data=TensorDataset(images[held_out], labels[held_out]),
    eval_every=23,
)

with torch.no_grad():
    accuracy = (result.model(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()
print(f"Held-out accuracy: {accuracy:.1%}")
sys.exit(0 if accuracy > 0.95 else 1)
