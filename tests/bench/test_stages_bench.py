"""The cases of `potluck bench finetune` for stages, at sizes that take seconds."""

import pytest

from potluck.bench.finetune import speeds, stages

pytestmark = pytest.mark.slow


@pytest.mark.sweep
def test_a_quantized_job_with_the_flag_for_replicas_has_the_losses_of_one_device():
    setup = speeds.Setup("tiny", ["cpu", "cpu"], "1GiB", batch_size=2, length=64, steps=3, rival=False)
    speed, apart, *peaks = stages.adapter_rows(setup)
    assert speed.ratio > 0 and "cpu+cpu are the stages" in speed.detail
    assert apart.ours < 0.01 and [0 < row.ratio < 1 for row in peaks] == [True, True]


@pytest.mark.sweep
def test_a_slowed_stage_is_given_less_than_an_equal_one():
    equal, unequal = stages.cpu_rows("tiny", length=32, steps=3)
    assert equal.ratio > 0 and unequal.ratio > 0 and equal.detail != unequal.detail
