"""The process between the caller and its workers. It imports torch once, forks them, and outlives them.

It is a fresh interpreter, so the caller's script is not run again, and the caller may have used CUDA. Where
the system cannot fork, each worker is a fresh interpreter too, which runs this file with its rank.
"""

import gc
import json
import os
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

Worker = tuple[Callable[[], object], Callable[[], object]]  # how to kill it, and how to wait for its end


def main(orders: dict[str, Any]) -> NoReturn:
    from potluck.system import processes

    workers: list[Worker] = []
    lifeline = processes.pipe_end(orders["lifeline"])
    try:
        processes.lead_group()
        for rank, worker in enumerate(_forked(orders) if orders["fork"] else _spawned(orders)):
            workers.append(worker)
            processes.pipe_end(orders["channels"][rank]).close()
        # systemd and Slurm signal every process of a job. The workers need this one while they save.
        for number in (signal.SIGINT, *processes.TERMINATIONS):
            signal.signal(number, signal.SIG_IGN)
        # The caller's own forks may hold the lifeline open after it is killed, so its pid is watched too.
        with suppress(BrokenPipeError):  # So Windows says that the lifeline has closed.
            while not (processes.is_orphan(orders["caller"]) or lifeline.poll(0.2)):
                pass
    except BaseException:
        traceback.print_exc()
    finally:
        for kill, _ in workers:
            kill()
        for _, wait in workers:
            wait()
        with suppress(OSError, EOFError):
            if (
                lifeline.poll() and lifeline.recv_bytes()
            ):  # A caller that says farewell lives, and needs the folder.
                orders["scratch"] = None
        if orders["scratch"]:
            shutil.rmtree(orders["scratch"], ignore_errors=True)
        processes.end_group(os.getpid())  # Ends whatever the workers started, and this process too.
        os._exit(1)


def _imported(orders: dict[str, Any]) -> Callable[[int], None]:
    """The function that makes this process the worker of a rank."""
    gc.disable()  # Imports make much that lasts, and collecting it again and again is wasted time.
    for name in orders["imports"]:
        import_module(name)
    from potluck.distributed.worker import serve

    gc.freeze()
    gc.enable()
    return lambda rank: serve(rank, len(orders["channels"]), orders["channels"][rank])


def _forked(orders: dict[str, Any]) -> Iterator[Worker]:
    serve = _imported(orders)
    for rank in range(len(orders["channels"])):
        if (pid := os.fork()) == 0:
            try:
                for other in (orders["lifeline"], *orders["channels"][rank + 1 :]):
                    os.close(other)
                serve(rank)
            finally:
                os._exit(1)
        yield partial(os.kill, pid, signal.SIGKILL), partial(os.waitpid, pid, 0)


def _spawned(orders: dict[str, Any]) -> Iterator[Worker]:
    from potluck.system.processes import start_python

    for rank, channel in enumerate(orders["channels"]):
        process = start_python(["-P", *sys.argv, str(rank)], [channel, *orders["pickles"]], leads=False)
        yield process.kill, process.wait


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    sys.path[:] = given["path"]  # Only now can potluck be imported.
    if len(sys.argv) > 2:
        _imported(given)(int(sys.argv[2]))
    else:
        main(given)
