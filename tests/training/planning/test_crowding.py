"""Workers that are given no limit are promised each free byte once."""

import pytest
from torch import nn
from training import toy_models as toy
from training.thread_workers import train_in_threads

import potluck

MIB = 1 << 20
OPTIONS = {"batch_size": 8, "steps": 1}


@pytest.fixture
def job(monkeypatch):
    for module in ("devices.capacities", "training.planning.limits"):
        monkeypatch.setattr(f"potluck.{module}.free_bytes", lambda device: 600 * MIB)
    model = toy.seeded(lambda: nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2)))
    return model, toy.points(), toy.squared_error


@pytest.mark.parametrize(
    ("layout", "limits"),
    [
        ({"devices": "cpu"}, [570]),
        ({"devices": "cpu,cpu,cpu"}, [190] * 3),
        ({"devices": "cpu,cpu", "memory": ["400MiB", None]}, [400, 190]),
        ({"replicas": "cpu+cpu,cpu"}, [190] * 3),
    ],
)
def test_a_plan_divides_what_is_free_among_all_workers_and_stages(job, layout, limits):
    plan = potluck.plan_training(*job, **layout, **OPTIONS)
    assert plan.limit_bytes == [limit * MIB for limit in limits]


def test_a_run_divides_it_likewise(job):
    _, ending, _ = train_in_threads(*job, [1, 1], **OPTIONS)
    assert ending.plan.limit_bytes == [285 * MIB] * 2
