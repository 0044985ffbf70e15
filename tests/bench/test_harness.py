import json
import os
import sys
from functools import partial

import pytest
import torch

from potluck import Error
from potluck.bench.harness.models import language_model, random_model
from potluck.bench.harness.processes import run_fresh, run_program
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import medians
from potluck.cli.bench_report import report


def test_sides_alternate_and_the_first_round_does_not_count():
    order, figures = [], {"a": [99, 1, 3], "b": [99, 4, 6]}

    def side(name):
        order.append(name)
        return figures[name].pop(0)

    assert medians(partial(side, "a"), partial(side, "b"), rounds=2) == [2, 5]
    assert "".join(order) == "abbaab"


def test_the_json_keeps_its_released_keys(capsys):
    report([Row("a case", "s", 1.0, "torch", 4.0, 0.5, lower_is_better=True)], json=True)
    released = dict(case="a case", ours=1, peer="torch", theirs=4, unit="s", target=0.5, ratio=0.25)
    assert json.loads(capsys.readouterr().out)[0].items() >= (released | {"lower_is_better": True}).items()


def test_a_rivals_failure_shows_its_last_words():
    with pytest.raises(Error, match=r"It failed\. It ended with:\nno such device"):
        run_program([sys.executable, "-c", "raise SystemExit('no such device')"], {}, "It failed.")


def test_an_unknown_random_model_is_refused():
    with pytest.raises(ValueError, match="random:gpt2"):
        language_model("random:gpt3")


@pytest.mark.slow
def test_each_fresh_process_has_its_own_variables():
    jobs = [(partial(os.getenv, "POTLUCK_TRIAL"), variables) for variables in ({"POTLUCK_TRIAL": "a"}, {})]
    assert list(run_fresh(jobs, prepare=os.getpid)) == ["a", None]


def test_a_random_model_has_every_weight_filled_and_its_head_tied():
    model = random_model("tiny", torch.float16)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for weight in model.parameters():
        assert (weight == 1).all() if weight.dim() == 1 else 0.018 < weight.float().std() < 0.022
