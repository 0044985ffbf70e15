import json
import subprocess
import sys

import pytest

from potluck.bench import startup


@pytest.mark.slow
@pytest.mark.sweep
def test_a_first_token_is_timed_in_two_processes_beside_transformers():
    line = "-m potluck bench startup --devices cpu --model tiny --case first-token --json"
    ended = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    rows = json.loads(ended.stdout)
    assert [row["case"].rpartition(", ")[2] for row in rows] == ["empty caches", "second process"]
    assert all(row["ours"] > 0 and row["ratio"] == pytest.approx(row["ours"] / row["theirs"]) for row in rows)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(("case", "count"), [("first-step", 1), ("new-step", 6), ("new-call", 6)])
def test_each_step_or_call_is_timed(case, count, eager):
    seconds = startup.CASES[case][0](startup.Trial("tiny", 1, "cpu", eager))
    assert len(seconds) == count and min(seconds) > 0


def test_a_new_length_is_set_against_its_own_repeats():
    assert startup._extra_seconds([90, 1, 1, 7, 3, 2, 5, 4, 6]) == ([5, 1], 3)
