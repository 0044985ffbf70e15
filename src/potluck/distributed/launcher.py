"""Starting a set of worker processes on this machine, and making sure that they end with their caller."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from potluck.system import processes


@contextmanager
def started(
    size: int, pickles: Sequence[int], imports: Sequence[str], scratch: Path
) -> Iterator[list[Connection]]:
    """A channel to each of `size` new workers. On exit they, and all that they started, are gone.

    They inherit the handles `pickles` and the modules `imports`, and wait for a `Monitor` to tell
    them what to run. If the caller is killed, the folder `scratch` is removed for it.
    """
    with ExitStack() as stack:
        pairs = [Pipe() for _ in range(size + 1)]
        # The lifeline carries no work. When it closes, the fork server knows that the caller has gone.
        *channels, lifeline = (stack.enter_context(ours) for ours, _ in pairs)
        *theirs, their_lifeline = (end.fileno() for _, end in pairs)
        orders = {
            "path": [entry or os.getcwd() for entry in map(os.fspath, sys.path)],
            "imports": imports,
            "fork": processes.FORKS,
            "pickles": pickles,
            "channels": theirs,
            "lifeline": their_lifeline,
            "caller": os.getpid(),
            "scratch": str(scratch),
        }
        try:
            server = processes.start_python(
                ["-P", str(Path(__file__).with_name("forkserver.py")), json.dumps(orders)],
                [*theirs, their_lifeline, *pickles],
                leads=True,  # so that Ctrl-C reaches only the caller
                env=_environment(),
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
                processes.end_group(server.pid)
                server.wait()


def _environment() -> dict[str, str]:
    return {
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_RAS_ENABLE": "0",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking for CUDA in any other way would break it in forks.
    }
