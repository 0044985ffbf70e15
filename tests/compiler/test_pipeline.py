import itertools
import random

import pytest

from potluck.compiler.planning.pipeline import Turn, in_flight, partition, pipeline_seconds, turns


@pytest.mark.parametrize(("stages", "count"), [(2, 1), (2, 8), (3, 2), (4, 9)])
def test_turns_follow_what_they_need_reuse_a_slot_only_when_it_is_free_and_keep_stages_busy(stages, count):
    ends, free = {}, [0] * stages
    for turn in turns(stages, count):
        stage, index, backward = turn
        slots = in_flight(stage, stages, count)
        needs = [Turn(stage, index, False)] * backward
        needs += [Turn(stage + 1, index, True)] * (backward and stage < stages - 1)
        needs += [Turn(stage - 1, index, False)] * (not backward and stage > 0)
        needs += [Turn(stage, index - slots, True)] * (not backward and index >= slots)
        free[stage] = ends[turn] = max([free[stage], *(ends[each] for each in needs)]) + 1 + backward
    assert len(ends) == 2 * stages * count and max(free) == pipeline_seconds([3] * stages, count)


@pytest.mark.parametrize("seed", range(20))
def test_no_cut_into_two_stages_that_fits_is_faster(seed):
    draw = random.Random(seed)
    seconds, tolls = [[draw.random() for _ in range(9)] for _ in range(2)], [draw.random() for _ in range(9)]
    nbytes = [draw.randint(1, 9) for _ in range(9)]
    held = list(itertools.accumulate(nbytes))
    rooms = [held[draw.randint(3, 7)], held[-1] - held[draw.randint(0, 3)]]

    def time(cut):
        return pipeline_seconds([sum(seconds[0][:cut]) + tolls[cut], sum(seconds[1][cut:]) + tolls[cut]], 4)

    fitting = [cut for cut in range(1, 9) if sum(nbytes[:cut]) <= rooms[0] and sum(nbytes[cut:]) <= rooms[1]]
    assert partition(seconds, tolls, nbytes, rooms, 4) == [0, min(fitting, key=time)]
