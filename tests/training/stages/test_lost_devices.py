"""A device that reports itself lost is dropped, and the run goes on with what is left."""

import re
import warnings

import pytest
import torch
from backends.vulkan.test_drivers import fail
from torch.utils.data import default_collate
from training import toy_models as toy

import potluck

pytestmark = pytest.mark.slow
MODEL, DATA = toy.mlp(dtype=torch.float32), toy.points(dtype=torch.float32)
OPTIONS = {"batch_size": 4, "steps": 3, "verbose": False}


def lose_vulkan(patch):
    fail(patch, "vkQueueSubmit", "VK_ERROR_DEVICE_LOST")


def assert_undisturbed(result):
    expected = potluck.train(MODEL, DATA, toy.squared_error, devices="cpu", **OPTIONS)
    assert result.loss_history == pytest.approx(expected.loss_history, rel=2e-5)


def test_a_lone_replica_goes_on_from_its_checkpoint_or_says_that_it_could(driver, tmp_path):
    def train(**options):
        with pytest.MonkeyPatch.context() as patch:
            options |= {
                "on_step": lambda record: record.step == 2 and lose_vulkan(patch),
                "shares": [1, 1],
                **OPTIONS,
            }
            return potluck.train(MODEL, DATA, toy.squared_error, replicas="vulkan:0+cpu", **options)

    with pytest.warns(UserWarning, match="vulkan:0 was lost.* goes on from step 1 on cpu"):
        assert_undisturbed(train(checkpoint_dir=tmp_path, checkpoint_every=1))
    with pytest.raises(potluck.Error, match=r"(?s)vulkan:0 was lost.*With checkpoint_dir=.* with cpu"):
        train()


@pytest.mark.parametrize(
    ("replicas", "said"),
    [("vulkan:0+cpu,cpu", "and is dropped"), ("vulkan:0+cpu,vulkan:0", r"goes on from step \d on cpu")],
    indirect=["replicas"],
)
@pytest.mark.sweep(keep=1)
def test_workers_go_on_with_another_replica_or_else_with_the_other_stages(replicas, said, tmp_path):
    def collate(rows):
        if (tmp_path / "lost").exists():
            lose_vulkan(pytest.MonkeyPatch())  # In a worker's process.
        return default_collate(rows)

    options = {"shares": [[1, 1], [2]], "on_step": lambda record: (tmp_path / "lost").touch(), **OPTIONS}
    with warnings.catch_warnings(record=True, action="always") as warned:
        result = potluck.train(
            MODEL, DATA, toy.squared_error, replicas=replicas, collate_fn=collate, **options
        )
    assert re.search(rf"lost a device \(vulkan:0 was lost.*{said}", str(warned[-1].message))
    assert_undisturbed(result)


def test_a_cuda_fault_drops_its_worker(tmp_path):
    """No card can be made to fail at will, so the worker with one sample raises torch's error."""

    def loss_fn(model, batch):
        if (tmp_path / "lost").exists() and len(batch[0]) == 1:
            raise RuntimeError("CUDA error: unspecified launch failure\nFor debugging consider...")
        return toy.squared_error(model, batch)

    options = {"shares": [1, 3], "on_step": lambda record: (tmp_path / "lost").touch(), **OPTIONS}
    with pytest.warns(UserWarning, match=r"Worker 0 on cpu lost a device .*launch failure.* is dropped"):
        assert_undisturbed(potluck.train(MODEL, DATA, loss_fn, devices="cpu,cpu", **options))
