"""Time NVFlare's own gradient tracking on the ring of `sites.py`, through its simulator.

NVFlare pins packages of its own, so it runs in another Python, which is given this file as its script.
"""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

_SITES = [f"site-{place}" for place in range(1, 5)]


def nvflare_step_seconds(python: Path, steps: int, warm_up: int) -> float:
    from potluck.bench.harness.processes import run_program
    from potluck.errors import Error

    with tempfile.TemporaryDirectory(prefix="potluck-") as folder:
        # A copy, since this file's own folder would put modules named like the standard ones on the path.
        Path(folder, "timed_tracking.py").write_text(Path(__file__).read_text())
        command = [str(python), "-c", f"import timed_tracking; timed_tracking.simulate({steps + 1})"]
        variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": folder, "TIMES": folder}
        variables["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
        failure = f"NVFlare did not finish. Does {python} have nvflare and torch?"
        output = run_program(command, variables, failure, Path(folder))
        logs = [json.loads(path.read_text()) for path in Path(folder).glob("*.times")]
    if len(logs) < len(_SITES) or any(len(times) < steps for times in logs):
        raise Error(f"{failure} It ended with:\n{output}")
    return statistics.mean((times[steps - 1] - times[warm_up - 1]) / (steps - warm_up) for times in logs)


def simulate(steps: int) -> None:
    from nvflare.app_opt.p2p.controllers import DistOptController
    from nvflare.app_opt.p2p.types import Config, Neighbor, Network, Node
    from nvflare.job_config.api import FedJob

    nodes = [
        Node(site, [Neighbor(_SITES[(place + side) % len(_SITES)], 1 / 3) for side in (-1, 1)])
        for place, site in enumerate(_SITES)
    ]
    job = FedJob(name="tracking")
    job.to_server(DistOptController(Config(Network(nodes), {"iterations": steps, "stepsize": 0.01})))
    for site in _SITES:
        job.to(TimedTracking(), site)
    job.simulator_run("workspace", threads=len(_SITES))


if __name__ == "timed_tracking":
    import torch
    from nvflare.app_opt.p2p.executors import GTExecutor
    from torch.utils.data import DataLoader, TensorDataset

    class TimedTracking(GTExecutor):
        def __init__(self) -> None:
            model = torch.nn.Sequential(torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
            # An epoch longer than the run, so that no evaluation is timed.
            data = TensorDataset(torch.rand(16 * 1024, 784), torch.randint(10, (16 * 1024,)))
            loader = DataLoader(data, batch_size=16)
            super().__init__(model, torch.nn.CrossEntropyLoss(), loader, loader, loader)
            self._times: list[float] = []

        def _update_local_state(self, stepsize: float) -> None:
            self._times.append(time.perf_counter())
            super()._update_local_state(stepsize)

        def _post_algorithm_run(self, *arguments: Any, **options: Any) -> None:
            Path(os.environ["TIMES"], f"{os.getpid()}-{id(self)}.times").write_text(json.dumps(self._times))
