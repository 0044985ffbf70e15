"""Language-model jobs run by peers, and curves from peers' records."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from potluck import peers
from potluck.errors import Error
from potluck.peers.algorithm.topologies import Topology
from potluck.peers.site.records import PeerResult, PeerStep
from potluck.recipes.finetune import run_job
from potluck.recipes.job import Job
from potluck.recipes.plot import plot_records
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.checkpoint.progress import Progress
from potluck.training.records import EvalRecord, StepRecord

_NOT_LOSSES = {"distance": "distance to the neighbours", "bytes_sent": "bytes sent"}


def simulate_job(
    job: Job, topology: Topology, peer_options: dict[str, Any], on_step: Callable[[StepRecord], None]
) -> list[PeerResult]:
    """Give each peer one stretch of the job's data. The first one's steps are logged, and its model kept.

    `peer_options` are those of `peers.simulate` that a job lacks, such as `algorithm`.
    """
    size, count = len(job.data), len(topology)
    if size < count:
        raise Error(f"There are {size} samples for {count} peers. Give more text, or a shorter --seq-len.")
    parts = [Subset(job.data, range(size * i // count, size * (i + 1) // count)) for i in range(count)]  # type: ignore[arg-type, var-annotated]
    results: list[PeerResult] = []

    def train(model: Any, data: Any, loss_fn: Any, *, on_step: Any, **options: Any) -> PeerResult:
        def first_only(record: PeerStep) -> None:
            if record.peer == "peer-0":
                on_step(record)

        try:
            results.extend(
                peers.simulate(model, parts, loss_fn, topology=topology, on_step=first_only, **options)
            )
        except KeyboardInterrupt as interrupt:
            if not hasattr(interrupt, "result"):
                raise
            results.extend(interrupt.result)
        return results[0]

    run_job(job, train, on_step=on_step, **peer_options)
    if job.options.plot and job.folder:
        curves = {result.peer: result.eval_history for result in results}
        job.folder.install(lambda staging: draw_peer_curves(curves, staging / "peers.png"))
    return results


def saved_records(folder: Path) -> dict[str, list[EvalRecord]]:
    """The records of each peer that has a checkpoint in or under `folder`, by the peer's name."""
    records = {}
    for parent in sorted({path.parent for path in folder.glob("**/step-*")}):
        checkpoint = Checkpoints(parent).latest()
        if checkpoint and "peer" in checkpoint.state:
            state = checkpoint.state
            records[state["identity"]["peer"]] = Progress.of(state).evaluations
    if not records:
        raise Error(f"{folder} holds no peer's checkpoint. Give a peer's --out or checkpoint_dir.")
    return records


def draw_peer_curves(histories: Mapping[str, Sequence[EvalRecord]], path: Path, show: str = "loss") -> None:
    if show != "loss" and show not in _NOT_LOSSES:
        raise ValueError(f"--show takes loss, distance or bytes_sent, not {show!r}.")
    runs = {
        name: [{**record.metrics, "seconds": record.seconds} for record in records]
        for name, records in histories.items()
    }
    sets = {key: key for records in histories.values() for record in records for key in record.metrics}
    curves = {key: key for key in sets if key not in _NOT_LOSSES} if show == "loss" else {show: ""}
    plot_records(runs, path, curves=curves, x="seconds", y_label=_NOT_LOSSES.get(show, "loss"))
