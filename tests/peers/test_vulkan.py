"""Peers on a Vulkan device, beside peers on a CPU."""

import pytest
import torch
from backends.vulkan.harness import needs
from peers import sites
from peers.problems import blobs, classify, network, sgd

from potluck import peers
from potluck.devices.vulkan import adapters

BLOBS = [blobs(label) for label in range(3)]
OPTIONS = {"steps": 8, "batch_size": 8, "eval_every": 4, "max_norm": 1.0, "verbose": False}


@pytest.fixture(autouse=True)
def no_validation_message():
    needs(adapters.adapters(), "a Vulkan driver")
    yield
    assert not adapters.instance().messages


def start_of(me):
    torch.manual_seed(me)
    return network(dropout=0)


def simulate(devices, **options):
    models = [start_of(me) for me in range(3)]
    return peers.simulate(models, BLOBS, classify, devices=devices, **OPTIONS | options)


@pytest.mark.slow
def test_a_vulkan_peer_takes_the_steps_of_a_cpu_peer_and_resumes_on_either(tmp_path):
    """With BatchNorm, whose statistics the device writes, and weights fetched from the first peer."""
    options = {"optimizer": sgd(0.1, momentum=0.5), "bits": None}
    for steps, devices in ((8, "cpu,vulkan:0,cpu"), (12, "vulkan:0,cpu,cpu")):
        expected = simulate("cpu", steps=steps, checkpoint_dir=tmp_path / "cpu", **options)
        results = simulate(devices, steps=steps, checkpoint_dir=tmp_path / "mixed", **options)
        assert [(r.devices[0].device, r.devices[0].fallbacks) for r in results] == [
            (device, ()) for device in devices.split(",")
        ]
        for result, reference in zip(results, expected, strict=True):
            assert result.loss_history == pytest.approx(reference.loss_history, rel=1e-4)
            trained = [[record.metrics["train"] for record in r.eval_history] for r in (result, reference)]
            assert trained[0] == pytest.approx(trained[1], rel=1e-4)
            torch.testing.assert_close(result.model.state_dict(), reference.model.state_dict())
            torch.testing.assert_close(
                result.model.state_dict(), results[0].model.state_dict(), rtol=0, atol=0
            )


@pytest.mark.slow
def test_a_vulkan_peer_learns_over_tls_a_class_that_it_never_saw(start, make_sites):
    devices = ["vulkan:0", "cuda:0" if torch.cuda.is_available() else "cpu"]
    children = [start(sites.learn_on, me, site, devices[me]) for me, site in enumerate(make_sites(2))]
    used, right, weights = zip(*(child.read() for child in children), strict=True)
    assert list(used) == devices and min(right) > 0.9 and weights[0] == weights[1]
