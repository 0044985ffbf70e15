"""Each of transformers' causal families generates what it does by itself, on the engine or the general path.

A seeded part runs by default. POTLUCK_SWEEP=all, as in `make test-families`, runs all.
"""

import os
import random

import pytest
import torch
from inference.causal_families import NAMES, OPTIONS, build, prompts
from inference.tiny_models import assert_same

import potluck

pytestmark = pytest.mark.slow


def chosen(seed, count):
    return NAMES if os.environ.get("POTLUCK_SWEEP") == "all" else random.Random(seed).sample(NAMES, count)


# The three that always run have caches that the engine must refuse, each in another way.
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", sorted({*chosen(0, 4), "jamba", "minimax", "moshi"}))
def test_greedy_tokens_are_the_models(family):
    expected = build(family).generate(**prompts(), **OPTIONS)
    with potluck.schedule(build(family), "cpu") as program:
        assert program.generate(**prompts(), **OPTIONS).tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", chosen(1, 3))
def test_the_general_path_gives_the_models_logits(family):
    options = prompts() | OPTIONS | {"return_dict_in_generate": True, "output_logits": True}
    expected = build(family).generate(**options)
    with potluck.schedule(build(family), "cpu") as program:
        found = program.generate(**options)
    assert torch.equal(found.sequences, expected.sequences)
    assert_same(found.logits, expected.logits, tolerance=2e-4)
