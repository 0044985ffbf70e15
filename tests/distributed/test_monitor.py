import pickle
import time

import cloudpickle
import pytest
import torch.distributed as dist

import potluck
from potluck.distributed.launcher import started
from potluck.distributed.monitor import Monitor


class ByValue:
    """Unpickles as the function, which a worker could not import."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return pickle.loads, (cloudpickle.dumps(self.function),)


@pytest.mark.slow
def test_workers_that_all_wait_for_each_other_are_noticed_but_not_those_that_wait_for_a_disk(tmp_path):
    def main(group, channel):
        group.connect(dist.FileStore(str(tmp_path / "store"), 2), {"hostname": "127.0.0.1"}, 600, None)
        channel.ready(lambda: "ready")
        if group.rank == 0:
            with group.excuse():
                time.sleep(3)
            channel.send("saved", None)
        group.gather([0])
        group.share(None, 1 - group.rank)  # Each waits to hear from the other.

    saved = []
    with started(2, [], [], tmp_path) as connections:
        monitor = Monitor(connections, ["cpu", "cpu"], {"saved": saved.append}, timeout=2)
        with pytest.raises(potluck.Error, match="All workers have waited for each other for 2 s"):
            monitor.run(ByValue(main), lambda: False)
    assert saved
