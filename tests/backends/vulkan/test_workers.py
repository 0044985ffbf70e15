"""Several workers, on one card and on several, hand results to each other through host memory."""

import pytest
import torch
from backends.vulkan.harness import assert_matches, rand
from torch import nn

import potluck
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.runtime import queues


@pytest.fixture(params=["one card", "as on two cards"])
def cards(request, driver, monkeypatch):
    class Forgetful(dict):
        def get(self, key):
            return None

    if request.param != "one card":
        monkeypatch.setattr(queues, "_open", Forgetful())


@pytest.mark.slow
def test_only_outputs_are_downloaded_and_calls_do_not_mix(cards, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Tanh())))
    inputs = [rand(rows, 256, seed=i) for i, rows in enumerate([2, 2, 5, 2, 5])]
    pins = {str(2 * i): i % 3 for i in range(4)}
    for program in (
        potluck.shard(model, [["vulkan:0"] * 3], shares=[1, 1, 1]),
        potluck.schedule(model, ["vulkan:0"] * 3, placement=pins),
    ):
        with program, monkeypatch.context() as patch, torch.no_grad():
            assert len(program.reserve(inputs[0]).splits) > 3
            downloads, download = [], VulkanBackend.download
            patch.setattr(
                VulkanBackend,
                "download",
                lambda *call, seen=downloads, real=download: (seen.append(1), real(*call))[1],
            )
            for x in inputs:
                assert_matches(program(x), model(x))
        assert len(downloads) == len(inputs)


def test_a_bad_index_on_an_earlier_worker_fails_that_call_alone(cards):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    with potluck.schedule(model, ["vulkan:0"] * 3, placement={"0": 0, "1": 1, "2": 2}) as program:
        with pytest.raises(IndexError, match="out of range"):
            program(torch.tensor([9]))
        assert_matches(program(torch.tensor([8])), model(torch.tensor([8])).detach())


def test_a_card_stays_open_until_its_last_worker_closes(driver, monkeypatch):
    monkeypatch.setattr(queues, "_open", {})
    first, second = VulkanBackend(0), VulkanBackend(0)
    queue = first._context.device.queue
    assert second._context.device.queue is queue
    first.close()
    second.allocate(256)
    assert not queue.finished
    second.close()
    assert queue.finished
