import pytest

from potluck.bench.training.own_loop import Trial, rows


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("case", "rivals"),
    [
        ("loop", ["potluck.train"] * 2),
        ("trainer", ["potluck train"]),
        ("images", ["cpu"] * 2),
        ("loading", ["the step alone"]),
    ],
)
def test_each_case_times_both_sides(case, rivals, monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    found = list(rows(case, Trial("cpu", "cpu", steps=1, tiny=True)))
    AcceleratorState._reset_state(reset_partial_state=True)
    assert [row.rival for row in found] == rivals and all(row.ratio > 0 for row in found)
