import json
import subprocess
import sys

import pytest

from potluck.bench.training.workloads import Stopwatch, workload


def bench(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "potluck", "bench", "train", *arguments], capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.sweep
def test_both_sides_are_timed_and_compared():
    ended = bench(
        "--case",
        "one-small",
        "--case",
        "unequal",
        "--devices",
        "cpu",
        "--rounds",
        "1",
        "--steps",
        "3",
        "--json",
    )
    assert ended.returncode == 0, ended.stderr
    rows = json.loads(ended.stdout)
    assert [row["peer"] for row in rows] == ["plain loop", "DDP"]
    assert all(row["ours"] > 0 and row["ratio"] == pytest.approx(row["ours"] / row["theirs"]) for row in rows)


def test_only_the_first_worker_is_slowed_and_its_gradients_are_the_same(tmp_path):
    calls, gradients = [], []
    for worker in range(2):
        work = workload("small", on_gpu=False)
        watch = Stopwatch(
            lambda *args, w=worker, f=work.loss_fn: calls.append(w) or f(*args), tmp_path, slowdown=3
        )
        watch(work.model, work.data.tensors).backward()
        gradients.append(work.model[0].weight.grad.tolist())
        assert len(watch.times()) == 1
    assert calls == [0, 0, 0, 1]
    assert gradients[0] == gradients[1]


def test_an_unknown_case_is_one_message():
    ended = bench("--case", "huge")
    assert ended.returncode == 2
    assert ended.stderr.startswith("Error: --case takes one-small")
