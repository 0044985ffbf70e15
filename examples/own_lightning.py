"""A Lightning module on any GPU: python own_lightning.py [DEVICE]"""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import potluck


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 4), nn.Tanh(), nn.Linear(4, 32))

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return (self.layers(x) - x).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return potluck.AdamW4bit(self.parameters(), lr=1e-2)


data = torch.randn(1024, 4) @ torch.randn(4, 32)
model = potluck.wrap(Autoencoder(), devices=sys.argv[1] if sys.argv[1:] else "auto")
before = model.training_step(data).item()
# To Lightning it is a CPU model.
trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, logger=False, enable_checkpointing=False)
trainer.fit(model, DataLoader(data, batch_size=64))
print(f"The loss went from {before:.3f} to {model.training_step(data).item():.3f}")
