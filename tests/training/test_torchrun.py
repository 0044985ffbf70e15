import shlex
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from training import torchrun_job
from training import toy_models as toy

from potluck.distributed.process_group import ProcessGroup
from potluck.training.parallel.torchrun import _common_start
from potluck.training.settings import Settings
from potluck.training.task import TrainingTask

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.mark.slow
def test_a_job_resumes_through_torchruns_restart(tmp_path, script_env):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    ended = subprocess.run(
        [*TORCHRUN, *launch, torchrun_job.__file__, tmp_path, "cpu", "5"],
        env=script_env,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("Resuming from step 4.") == 1
    torchrun_job.check(tmp_path, size=2, resumed_from=4)


@pytest.mark.slow
def test_two_machines_with_unequal_numbers_of_workers(tmp_path, script_env):
    """The machines are two new network namespaces, joined by a virtual cable and to nothing else."""
    probe = ["unshare", "-rn", "ip", "link", "add", "left", "type", "veth", "peer", "name", "right"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run(probe).returncode:
        pytest.skip("needs ip, and the right to make network namespaces")

    def machine(rank, workers, cable):
        launch = [
            "--nnodes=2",
            f"--node-rank={rank}",
            f"--nproc-per-node={workers}",
            "--master-addr=10.0.0.1",
        ]
        command = shlex.join([*TORCHRUN, *launch, torchrun_job.__file__, str(tmp_path), "cpu", "0"])
        plug = f"ip link set lo up; ip addr add 10.0.0.{rank + 1}/24 dev {cable}; ip link set {cable} up"
        return f"{plug}; {command}"

    second = f"ip link add right type veth peer name left netns $1; {machine(1, 2, 'right')}"
    first = f"""
        unshare -n sh -ec {shlex.quote(second)} second $$ &
        until ip link show left >/dev/null 2>&1; do sleep 0.1; done
        {machine(0, 1, "left")}
        wait $!
    """
    ended = subprocess.run(
        ["timeout", "280", "unshare", "-rn", "sh", "-ec", first],
        env=script_env,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    torchrun_job.check(tmp_path, size=3, resumed_from=0)


def test_a_process_with_other_data_is_told_the_difference():
    store = dist.HashStore()

    def join(rank):
        group = ProcessGroup(rank, 2)
        group.connect(store, {"hostname": "127.0.0.1"}, 60, None)
        try:
            _common_start(
                TrainingTask(models[rank], toy.points(20 + rank), toy.squared_error, Settings(steps=1), None),
                group,
            )
        finally:
            group.close(cleanly=True)

    models = [toy.mlp(), toy.mlp()]
    with (
        ThreadPoolExecutor(2) as pool,
        pytest.raises(ValueError, match="data length is 20 there and 21 here"),
    ):
        [pool.submit(join, rank) for rank in range(2)][1].result()
