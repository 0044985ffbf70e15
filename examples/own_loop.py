"""A plain PyTorch loop on any GPU: python own_loop.py [DEVICE]

The images are scikit-learn's copy of E. Alpaydin and C. Kaynak's digits: pip install scikit-learn.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import potluck

images, labels = map(torch.tensor, load_digits(return_X_y=True))
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
model = potluck.wrap(model, devices=sys.argv[1] if sys.argv[1:] else "auto")  # The only new line.
optimizer = potluck.AdamW4bit(model.parameters(), lr=3e-3)  # Any other works, but this one stays on the GPU.

losses = []
for rows in torch.randint(len(labels), (30, 64)):
    loss = functional.cross_entropy(model(images[rows].float() / 16), labels[rows])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
