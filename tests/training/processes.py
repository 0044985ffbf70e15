"""Looking at processes from outside."""

import os
import time
from contextlib import suppress
from pathlib import Path


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def note_pids(folder):
    """Called in a worker: leave its id and its parent's."""
    for role, pid in (("worker", os.getpid()), ("server", os.getppid())):
        (Path(folder) / f"{role}-{pid}.pid").touch()


def noted(folder, role="*"):
    return sorted(int(path.stem.rpartition("-")[2]) for path in Path(folder).glob(f"{role}-*.pid"))


def descriptors(pid="self"):
    links = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            links.append(os.readlink(path))
    return links


def listening_addresses(pid):
    """In the kernel's hexadecimal, where 127.0.0.1 is 0100007F."""
    tables = [path for name in ("tcp", "tcp6") if (path := Path(f"/proc/{pid}/net/{name}")).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    own = descriptors(pid)
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
