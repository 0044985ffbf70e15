import itertools
import random

import pytest

from potluck.compiler.planning.pipeline import LEAD, Turn, in_flight, partition, pipeline_seconds, turns


def simulated(seconds, count, lead):
    """A step's time. A turn that comes before one that it needs, or before its slot is free, fails."""
    ends, free, stages = {}, [0] * len(seconds), len(seconds)
    for turn in turns(stages, count, lead):
        stage, index, backward = turn
        slots = in_flight(stage, stages, count, lead)
        needs = [Turn(stage, index, False)] * backward
        needs += [Turn(stage + 1, index, True)] * (backward and stage < stages - 1)
        needs += [Turn(stage - 1, index, False)] * (not backward and stage > 0)
        needs += [Turn(stage, index - slots, True)] * (not backward and index >= slots)
        start = max([free[stage], *(ends[each] for each in needs)])
        free[stage] = ends[turn] = start + seconds[stage] * (1 + backward) / 3
    assert len(ends) == 2 * stages * count
    return max(free)


@pytest.mark.parametrize("lead", [1, LEAD])
@pytest.mark.parametrize(("stages", "count"), [(2, 1), (2, 8), (3, 2), (4, 9)])
def test_turns_keep_equal_stages_busy(stages, count, lead):
    step = [3] * stages, count, lead
    assert simulated(*step) == pipeline_seconds(*step) == 3 * (count + stages - 1)


@pytest.mark.parametrize("seed", range(40))
def test_the_estimate_of_a_step_is_close_to_its_time(seed):
    draw = random.Random(seed)
    seconds = [draw.uniform(1, 3) for _ in range(draw.randint(2, 4))]
    step = seconds, draw.choice([1, 2, 8, 16]), draw.choice([1, LEAD])
    assert pipeline_seconds(*step) == pytest.approx(simulated(*step), rel=0.05)


def test_a_longer_lead_lets_the_first_stage_take_more():
    assert simulated([1.05, 0.95], 8, LEAD) < 0.97 * min(simulated([x, 2 - x], 8, 1) for x in (1, 1.05))


@pytest.mark.parametrize("seed", range(20))
def test_no_cut_into_two_stages_that_fits_is_faster(seed):
    draw = random.Random(seed)
    seconds, tolls = [[draw.random() for _ in range(9)] for _ in range(2)], [draw.random() for _ in range(9)]
    nbytes = [draw.randint(1, 9) for _ in range(9)]
    held = list(itertools.accumulate(nbytes))
    rooms = [held[draw.randint(3, 7)], held[-1] - held[draw.randint(0, 3)]]

    def time(cut):
        return pipeline_seconds(
            [sum(seconds[0][:cut]) + tolls[cut], sum(seconds[1][cut:]) + tolls[cut]], 4, LEAD
        )

    fitting = [cut for cut in range(1, 9) if sum(nbytes[:cut]) <= rooms[0] and sum(nbytes[cut:]) <= rooms[1]]
    assert partition(seconds, tolls, nbytes, rooms, 4) == [0, min(fitting, key=time)]
