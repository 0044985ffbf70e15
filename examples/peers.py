"""Four real peers on one machine, each in its own process, talking over TLS.

Each holds points from only one of four classes, yet all end with one model that knows every class.
Needs the "peers" extra. Run: python examples/peers.py
"""

import multiprocessing
import socket
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from potluck import peers

NAMES = ["north", "east", "south", "west"]
CENTRES = torch.tensor([[0.0, 2.0], [2.0, 0.0], [0.0, -2.0], [-2.0, 0.0]])


def points(labels: torch.Tensor) -> TensorDataset:
    return TensorDataset(CENTRES[labels] + 0.5 * torch.randn(len(labels), 2), labels)


def loss_fn(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def site(name: str, folder: Path) -> str:
    torch.set_num_threads(1)  # Four peers share this machine.
    result = peers.train(
        nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 4)),
        points(torch.full((512,), NAMES.index(name))),
        loss_fn,
        roster=folder / "roster.toml",
        name=name,
        key=folder / f"{name}.key",
        steps=100,
        lr=0.02,
        devices="cpu",
        verbose=False,
    )
    inputs, labels = points(torch.arange(1000) % 4).tensors
    accuracy = (result.model(inputs).argmax(1) == labels).float().mean()
    return (
        f"{name} saw one class, sent {result.bytes_sent:,} bytes, and gets {accuracy:.1%} of all four right"
    )


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # Between real sites, each runs `potluck peers keygen` and shares only the entry that it prints.
        entries = [peers.keygen(name, free_address(), folder / f"{name}.key").entry() for name in NAMES]
        (folder / "roster.toml").write_text("\n".join(['topology = "ring"', *entries]))
        context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        context.set_forkserver_preload(["potluck.peers", "torch._dynamo"])  # Import torch only once.
        with ProcessPoolExecutor(len(NAMES), context) as pool:
            print(*pool.map(site, NAMES, [folder] * len(NAMES)), sep="\n")
