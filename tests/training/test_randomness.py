import subprocess
import sys

import pytest

# The collector runs at nearly every allocation, and always finds a tensor to free.
THREADS = """
import gc, threading, torch
from potluck.training.randomness import has_drawn, preserved_randomness, reseed

def litter(phase, _):
    if phase == "start":
        cycle = [torch.empty(1)]
        cycle.append(cycle)

def work():
    for step in range(300):
        with preserved_randomness():
            reseed(step)
            has_drawn(torch.device("cpu"))

gc.freeze()
gc.callbacks.append(litter)
gc.set_threshold(1)
threads = [threading.Thread(target=work) for _ in range(2)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
gc.callbacks.clear()
assert gc.isenabled()
"""


@pytest.mark.slow
def test_threads_that_save_and_seed_the_generator_do_not_deadlock():
    done = subprocess.run([sys.executable, "-c", THREADS], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
