"""Starting processes, handing them files and pipes, and ending them with all that they started.

A handle is the number by which a file or a pipe is known in a process and in those that inherit it. Only
for a file on Windows is that not its `fileno()`.
"""

import ctypes
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import connection
from typing import Any

# Windows has no fork, and macOS's own libraries crash in a child that is forked and does not exec.
FORKS = sys.platform == "linux"

if sys.platform == "win32":
    import msvcrt
    from ctypes.wintypes import HANDLE

    TERMINATIONS = (signal.SIGTERM, signal.SIGBREAK)  # The second is Ctrl-Break.
    KILL = signal.SIGTERM  # `os.kill` ends a process at once for any number.
    _JOB_LIMITS, _KILL_ON_CLOSE = 9, 0x2000

    def handle_of(descriptor: int) -> int:
        return msvcrt.get_osfhandle(descriptor)

    def descriptor_of(handle: int) -> int:
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def keep_from_children(handle: int) -> None:
        os.set_handle_inheritable(handle, False)

    def after_fork(action: Callable[[], object]) -> None:
        pass

    def start_python(arguments: Sequence[str], handles: Sequence[int], *, leads: bool, **options: Any) -> Any:
        """A `Popen` that inherits these handles alone. One that `leads` a group gets no Ctrl-C."""
        # A virtual environment's python.exe only starts the real one. Go round it, as multiprocessing does.
        options["env"] = {**options.get("env", os.environ), "__PYVENV_LAUNCHER__": sys.executable}
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        try:
            return subprocess.Popen(
                [sys._base_executable, *arguments],
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP if leads else 0,
                stdin=subprocess.DEVNULL,
                **options,
            )
        finally:
            for handle in handles:
                keep_from_children(handle)

    def lead_group() -> None:
        """The leader's first call. All that it starts will be in a job object, which ends when it does."""
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = HANDLE
        job = HANDLE(kernel.CreateJobObjectW(None, None))
        limits = struct.pack("16xI124x", _KILL_ON_CLOSE)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        if not (
            kernel.SetInformationJobObject(job, _JOB_LIMITS, limits, len(limits))
            and kernel.AssignProcessToJobObject(job, HANDLE(kernel.GetCurrentProcess()))
        ):
            raise ctypes.WinError(ctypes.get_last_error())

    def end_group(leader: int) -> None:
        with suppress(OSError):  # It has ended already.
            os.kill(leader, KILL)

    def is_orphan(parent: int) -> bool:
        """Windows does not tell. With no forks, a pipe that the parent holds is sure to close with it."""
        return False

    def pipe_end(handle: int) -> Any:
        """An inherited end of a `multiprocessing.Pipe`."""
        return connection.PipeConnection(handle)

    def limit_reads(handle: int, seconds: float) -> None:
        """Make a read from a pipe an OSError after so long. Windows sends a message whole, so none waits."""

else:
    # Cluster schedulers and containers send SIGTERM ahead of a kill, and a terminal that closes sends SIGHUP.
    TERMINATIONS = (signal.SIGTERM, signal.SIGHUP)
    KILL = signal.SIGKILL

    def handle_of(descriptor: int) -> int:
        return descriptor

    def descriptor_of(handle: int) -> int:
        return handle

    def keep_from_children(handle: int) -> None:
        os.set_inheritable(handle, False)

    def after_fork(action: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=action)

    def start_python(arguments: Sequence[str], handles: Sequence[int], *, leads: bool, **options: Any) -> Any:
        return subprocess.Popen(
            [sys.executable, *arguments],
            pass_fds=handles,
            start_new_session=leads,
            stdin=subprocess.DEVNULL,
            **options,
        )

    def lead_group() -> None:
        pass

    def end_group(leader: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, KILL)

    def is_orphan(parent: int) -> bool:
        return os.getppid() != parent

    def pipe_end(handle: int) -> Any:
        return connection.Connection(handle)

    def limit_reads(handle: int, seconds: float) -> None:
        with socket.socket(fileno=os.dup(handle)) as end:
            end.setblocking(True)
            end.setsockopt(
                socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(min(seconds, 1e6)), 0)
            )
