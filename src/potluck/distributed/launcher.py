"""Starting a set of worker processes on this machine, and making sure that they end with their caller."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path


@contextmanager
def started(
    size: int, pickles: Sequence[int], imports: Sequence[str], scratch: Path
) -> Iterator[list[Connection]]:
    """A channel to each of `size` new workers. On exit they, and all that they started, are gone.

    They inherit the file descriptors `pickles` and the modules `imports`, and wait for a `Monitor` to tell
    them what to run. If the caller is killed, the folder `scratch` is removed for it.
    """
    with ExitStack() as stack:
        pairs = [socket.socketpair() for _ in range(size + 1)]
        for pair in pairs:
            for end in pair:
                end.setblocking(True)  # whatever default timeout the caller has set
        # The lifeline carries no work. When it closes, the fork server knows that the caller has gone.
        *channels, lifeline = (stack.enter_context(Connection(ours.detach())) for ours, _ in pairs)
        *theirs, their_lifeline = (end.fileno() for _, end in pairs)
        orders = {
            "path": [entry or os.getcwd() for entry in map(os.fspath, sys.path)],
            "imports": imports,
            "channels": theirs,
            "lifeline": their_lifeline,
            "caller": os.getpid(),
            "scratch": str(scratch),
        }
        try:
            server = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("forkserver.py")), json.dumps(orders)],
                pass_fds=[*theirs, their_lifeline, *pickles],
                env=_environment(),
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C reaches only the caller
            )
        finally:
            for _, end in pairs:
                end.close()
        try:
            yield channels
        finally:
            try:
                with suppress(OSError):
                    lifeline.send_bytes(b"farewell")
                    lifeline.poll(10)  # It closes when the server has reaped the workers and ended.
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(server.pid, signal.SIGKILL)
                server.wait()


def _environment() -> dict[str, str]:
    return {
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_RAS_ENABLE": "0",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking for CUDA in any other way would break it in forks.
    }
