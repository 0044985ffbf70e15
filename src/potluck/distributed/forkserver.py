"""The process between the caller and its workers. It imports torch once, forks them, and outlives them.

It is a fresh interpreter, so the caller's script is not run again, and the caller may have used CUDA.
"""

import gc
import json
import os
import select
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import NoReturn


def main() -> NoReturn:
    orders = json.loads(sys.argv[1])
    sys.path[:] = orders["path"]
    workers: list[int] = []
    try:
        gc.disable()  # Imports make much that lasts, and collecting it again and again is wasted time.
        for name in orders["imports"]:
            import_module(name)
        from potluck.distributed.worker import serve

        gc.freeze()
        gc.enable()
        for rank, channel in enumerate(orders["channels"]):
            if (pid := os.fork()) == 0:
                try:
                    for other in (orders["lifeline"], *orders["channels"][rank + 1 :]):
                        os.close(other)
                    serve(rank, len(orders["channels"]), channel)
                finally:
                    os._exit(1)
            workers.append(pid)
            os.close(channel)
        # systemd and Slurm signal every process of a job. The workers need this one while they save.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        # The caller's own forks may hold the lifeline open after it is killed, so its pid is watched too.
        while os.getppid() == orders["caller"] and not select.select([orders["lifeline"]], [], [], 0.2)[0]:
            pass
    except BaseException:
        traceback.print_exc()
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        for pid in workers:
            os.waitpid(pid, 0)
        with suppress(OSError):
            os.set_blocking(orders["lifeline"], False)
            if os.read(orders["lifeline"], 1):  # A caller that says farewell lives, and needs the folder.
                orders["scratch"] = None
        if orders["scratch"]:
            shutil.rmtree(orders["scratch"], ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # Ends whatever the workers started, and this process too.
        os._exit(1)


if __name__ == "__main__":
    main()
