"""No submission is long enough for a driver to reset the device, and a reset never passes for a result."""

import dataclasses
import math
import random

import pytest
import torch
from backends.vulkan.harness import compare, rand
from backends.vulkan.test_limits import every_shader
from backends.vulkan.test_recordings import assume_speed, submitted  # noqa: F401
from torch import nn

import potluck
from potluck.backends.vulkan.runtime import submissions
from potluck.backends.vulkan.runtime.submissions import BoundDispatch
from potluck.devices.vulkan import api


def test_the_parts_of_a_dispatch_are_short_and_take_each_workgroup_once():
    draw = random.Random(0)
    for _ in range(300):
        limit = draw.choice([13, 65535])
        grid, seconds = (draw.randint(1, limit), draw.randint(1, 13)), draw.uniform(0.1, 30)
        parts = list(submissions._in_parts(BoundDispatch(0, 0, b"", grid, seconds), 0.1, limit))
        (width,) = {part.grid[0] for part in parts}
        rows = [part.first_row + row for part in parts for row in range(part.grid[1])]
        assert rows == list(range(len(rows))) and max(width, len(rows)) <= limit
        assert 0 <= width * len(rows) - math.prod(grid) < width
        assert all(part.seconds <= 0.1 + 1e-9 for part in parts) or len(parts) == len(rows)
        assert max(part.seconds for part in parts) <= max(0.1, 2 * seconds / min(limit, math.prod(grid)))


def test_a_part_has_the_workgroups_to_fill_a_card_however_long_each_is():
    draw = random.Random(0)
    for _ in range(300):
        groups, seconds, fewest = draw.randint(1, 20_000), draw.uniform(0.1, 100), draw.randint(2, 264)
        parts = list(
            submissions._in_parts(BoundDispatch(0, 0, b"", (groups, 1), seconds), 0.1, 65535, fewest)
        )
        sizes = [math.prod(part.grid) for part in parts]
        assert groups <= sum(sizes) < groups + sizes[0]
        assert min(fewest, groups) <= min(sizes) and max(sizes) <= max(fewest, groups * 0.1 / seconds)


@pytest.mark.slow
def test_every_shader_gives_the_same_results_in_parts(vulkan, monkeypatch, submitted):  # noqa: F811
    assume_speed(monkeypatch, 1e3, 1e3)
    lowered = compare(vulkan, every_shader, rand(70, 72), rand(40, 72), tolerance=1e-4)
    assert len(submitted) > 2 * lowered.steps


@pytest.mark.slow
def test_one_long_product_is_divided_except_while_the_device_shows_itself_fast(driver, monkeypatch):
    model, x, pieces = nn.Linear(64, 512), rand(256, 64), []
    submit = submissions.Submissions.submit
    monkeypatch.setattr(
        submissions.Submissions, "submit", lambda run: (submit(run), pieces.append(len(run._pieces)))[0]
    )
    assume_speed(monkeypatch, 1, 1e12)
    monkeypatch.setattr(submissions, "SUBMISSION_SECONDS", 1000)
    with potluck.schedule(model, "vulkan:0") as program:
        for _ in range(3):
            torch.testing.assert_close(program(x), model(x).detach())
        assert pieces[0] >= 8 and pieces[-1] == 1
        monkeypatch.setattr(submissions, "SUBMISSION_SECONDS", 1e-7)
        torch.testing.assert_close(program(x), model(x).detach())
        assert pieces[-1] >= 8


def test_a_sum_over_a_broadcast_is_divided_though_it_moves_few_bytes(vulkan, monkeypatch, submitted):  # noqa: F811
    assume_speed(monkeypatch, 1e6, 1e12)
    compare(vulkan, lambda a, b: (a - b).abs().sum(1), rand(512, 1), rand(1, 512))
    assert len(submitted) >= 8


def throw_away(monkeypatch, nth, count):
    """As after a reset, `count` submissions from the `nth` on are reported as done, and none of them runs."""
    seen = []

    def command(call):
        def submit(queue, one, reference, fence):
            seen.append(queue)
            if nth < len(seen) <= nth + count:
                reference._obj.commandBufferCount = 0
            return real(queue, one, reference, fence)

        real = vars(call).get("real") or api.Commands.__getattr__(call, "vkQueueSubmit")
        call.real = real
        return submit

    monkeypatch.setattr(api.Commands, "vkQueueSubmit", property(command, lambda *_: None), raising=False)


@pytest.mark.parametrize(
    ("nth", "count", "stops_at_reset"), [(0, 1, False), (1, 1, False), (0, 99, False), (0, 99, True)]
)
def test_work_that_a_reset_threw_away_is_an_error_and_not_the_last_result(
    driver, monkeypatch, nth, count, stops_at_reset
):
    real = driver.adapters[0]
    quirks = dataclasses.replace(real.quirks, stops_at_reset=stops_at_reset)
    monkeypatch.setattr(driver, "adapters", [dataclasses.replace(real, quirks=quirks)])
    with potluck.schedule(torch.neg, "vulkan:0") as program, monkeypatch.context() as patch:
        program(torch.ones(3))
        throw_away(patch, nth, count)
        for _ in range(2):
            with pytest.raises(potluck.Error, match="vulkan:0 was lost"):
                program(torch.zeros(3))
    with potluck.schedule(torch.neg, "vulkan:0") as program:
        assert program(torch.ones(3)).tolist() == [-1] * 3
