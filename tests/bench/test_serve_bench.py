"""`potluck bench serve`, at a tiny size."""

import pytest

from potluck.bench.serving import endurance, speeds

pytestmark = pytest.mark.slow


@pytest.mark.sweep
def test_both_servers_answer_the_same_clients(llama_cpp):
    rows = list(speeds.Benchmark(["many", "chat"], "tiny", "cpu", 2, 40, 4, 1, None).rows())
    assert [row.rival for row in rows] == ["llama-server"] * 3 + ["the first turn"]
    assert all(row.ratio > 0 for row in rows)


@pytest.mark.sweep
def test_endurance_counts_a_wrong_reply_and_no_other(monkeypatch):
    cases = endurance._good_cases

    def spoiled(*arguments):
        good = cases(*arguments)
        return [*good, good[0]._replace(text=good[0].text + "!")]

    monkeypatch.setattr(endurance, "_DISTINCT", 5)
    monkeypatch.setattr(endurance, "_good_cases", spoiled)
    seen, passes = [], endurance._passes
    monkeypatch.setattr(
        endurance, "_passes", lambda session, case: seen.append(case) or passes(session, case)
    )
    wrong, _ = endurance.rows(60)
    assert wrong.ours == sum(str(case.text).endswith("!") for case in seen) > 0 and not wrong.met
