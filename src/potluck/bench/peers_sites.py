"""Real peers on this machine, each in its own process."""

import multiprocessing
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from potluck.errors import Error
from potluck.peers.site.keys import keygen


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{held.getsockname()[1]}" for held in sockets]


def write_roster(folder: Path, addresses: Sequence[str], topology: str = "ring") -> list[dict[str, Any]]:
    """Keys and a roster for sites named peer-0 and so on. Returns each site's arguments to `peers.train`."""
    roster, names = folder / "roster.toml", [f"peer-{place}" for place in range(len(addresses))]
    sites = [keygen(name, at, folder / f"{name}.key") for name, at in zip(names, addresses, strict=True)]
    roster.write_text("\n".join([f'topology = "{topology}"\n', *(site.entry() for site in sites)]))
    return [{"roster": roster, "name": name, "key": folder / f"{name}.key"} for name in names]


class Child:
    """A process that runs `work(report, *arguments)`, and whose reports are read here."""

    def __init__(self, work: Callable[..., None], *arguments: Any) -> None:
        # One fresh process imports torch and forks every child, which saves seconds for each.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "potluck.peers"])
        self._reports, far = context.Pipe(duplex=False)
        self.process: BaseProcess = context.Process(target=_run, args=(far, work, arguments), daemon=True)
        self.process.start()
        far.close()

    def read(self, patience: float = 200) -> Any:
        try:
            if self._reports.poll(patience):
                return self._reports.recv()
        except EOFError:
            raise Error("A peer's process ended before it reported. Its own message is above.") from None
        raise Error(f"A peer's process reported nothing in {patience:g} s.")

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self._reports.close()


@contextmanager
def children() -> Iterator[Callable[..., Child]]:
    """A function that starts a Child. None outlives the block."""
    with ExitStack() as stack:

        def start(work: Callable[..., None], *arguments: Any) -> Child:
            child = Child(work, *arguments)
            stack.callback(child.kill)
            return child

        yield start


def _run(pipe: Connection, work: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    import torch

    torch.set_num_threads(1)
    work(pipe.send, *arguments)
