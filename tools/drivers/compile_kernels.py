"""Runs under one driver. Writes its pickled `Adapter` or, given a file of kernels, compiles each.

The driver prints its statistics to stderr, and a line that starts with MARK follows those of each kernel.
"""

import contextlib
import ctypes
import pickle
import sys
import time
from pathlib import Path

from potluck.devices.vulkan.adapters import adapter

MARK = "compiled in seconds:"


def main() -> None:
    if len(sys.argv) == 1:
        sys.stdout.buffer.write(pickle.dumps(adapter(0)))
        return
    from potluck.backends.vulkan.runtime.device import VulkanDevice
    from potluck.backends.vulkan.runtime.pipelines import Pipelines

    # Unbuffered, printing would take the driver longer than compiling does.
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 20)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stderr"), buffer, 0, len(buffer))

    def mark(seconds: float) -> None:
        libc.fflush(None)
        print(MARK, seconds, file=sys.stderr, flush=True)

    with (
        contextlib.closing(VulkanDevice(adapter(0), "vulkan:0")) as device,
        contextlib.closing(Pipelines(device)) as pipelines,
    ):
        mark(0)  # What came before is of the driver's own shaders.
        for kernel in pickle.loads(Path(sys.argv[1]).read_bytes()):
            start = time.process_time()  # Which other programs on the machine do not lengthen.
            pipelines.acquire([kernel])
            mark(time.process_time() - start)


if __name__ == "__main__":
    main()
