"""A server's process on a free port of loopback, which never outlives its block."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from potluck.bench.harness.processes import free_addresses
from potluck.errors import Error

POTLUCK = (sys.executable, "-m", "potluck", "serve")
_PATIENCE = 600  # Seconds.


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    address: str
    log: Path  # All that it writes.

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def is_healthy(self) -> bool:
        connection = HTTPConnection(self.address, timeout=10)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()


@contextmanager
def serving(command: Sequence[object]) -> Iterator[Server]:
    """Once it is ready. The command must take --host and --port."""
    (address,) = free_addresses(1)
    host, port = address.split(":")
    words = [*map(str, command), "--host", host, "--port", port]
    with tempfile.TemporaryDirectory(prefix="potluck-") as folder, open(Path(folder, "log"), "wb") as log:
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        server, deadline = Server(process, address, Path(log.name)), time.monotonic() + _PATIENCE
        try:
            while not server.is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    output = server.log.read_text(errors="replace")[-2000:]
                    raise Error(f"`{' '.join(words)}` did not start. It ended with:\n{output}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
