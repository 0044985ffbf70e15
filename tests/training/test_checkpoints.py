import collections
import gc
import json
import math
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from training import toy_models as toy

import potluck
from potluck.training.checkpoint import folder as module
from potluck.training.checkpoint.folder import Checkpoints
from potluck.weights.mappings import Mappings


def filled(folder, *steps):
    checkpoints = Checkpoints(folder)
    for step in steps:
        checkpoints.save(step, {"weights": torch.full((2000,), float(step)), "position": 1234})
    return checkpoints


def test_nested_state_comes_back_as_it_was(tmp_path):
    base = torch.arange(24.0)
    tensors = {
        "base": base,
        "tied": base,
        "slice": base[3:9],
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(3),
        "half": base.bfloat16(),
        "complex": base.to(torch.complex128),
        "flags": base > 3,
        "channels_last": base.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "sparse": torch.eye(3).to_sparse(1),
        "a/b": torch.ones(1),
        "a": {"b": torch.zeros(1)},
    }
    plain = {
        0: (1, 2.5, None, True),
        (1, "edge"): [math.inf, 2**70, b"\x00\xff", "\udc80"],
        "tensor": "not one",
        "milestones": collections.Counter([2, 2]),
        "set": {3},
        "dtype": torch.float16,
        "numpy": np.float32(0.5),
    }
    Checkpoints(tmp_path).save(1, [tensors, plain, np.arange(3), math.nan])
    got_tensors, got_plain, array, nan = Checkpoints(tmp_path).latest().state
    torch.testing.assert_close(got_tensors, tensors, rtol=0, atol=0)
    assert got_tensors["channels_last"].is_contiguous(memory_format=torch.channels_last)
    assert got_plain == plain and type(got_plain["milestones"]) is collections.Counter
    assert array.tolist() == [0, 1, 2] and math.isnan(nan)


def test_what_cannot_be_stored_is_named(tmp_path):
    with pytest.raises(TypeError, match="groups/0 is a builtin_function"):
        Checkpoints(tmp_path).save(1, {"groups": [print]})


def test_the_two_newest_are_kept_and_nothing_else_is_touched(tmp_path):
    (tmp_path / "step-notes").mkdir()
    filled(tmp_path, 1, 2, 3, 3)
    assert sorted(os.listdir(tmp_path)) == ["step-00000002", "step-00000003", "step-notes"]


@pytest.mark.parametrize("file", ["state.json", "tensors.safetensors"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(tmp_path, file, harm):
    checkpoints = filled(tmp_path, 1, 2)
    path = checkpoints.path(2) / file
    data = path.read_bytes()
    flipped = data.replace(b"1234", b"1235") if file == "state.json" else data[:-1] + b"\x01"
    path.unlink() if harm == "delete" else path.write_bytes(flipped if harm == "flip" else data[:100])
    with pytest.warns(UserWarning, match=r"step-00000002 is damaged.*Using step-00000001"):
        assert checkpoints.latest().state["weights"][0] == 1
    assert filled(tmp_path, 3).steps() == [1, 3]


def test_with_no_sound_checkpoint_nothing_starts_afresh(tmp_path):
    (filled(tmp_path, 1).path(1) / "state.json").write_text("[]")
    with pytest.raises(potluck.Error, match=r"step-00000001 is damaged.*No sound one"):
        Checkpoints(tmp_path).latest()


def test_a_newer_format_is_refused_not_skipped(tmp_path, monkeypatch):
    filled(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(module, "VERSION", module.VERSION + 1)
        filled(tmp_path, 2)
    with pytest.raises(potluck.Error, match=r"version 3.*Upgrade"):
        Checkpoints(tmp_path).latest()


@pytest.mark.filterwarnings("error", "ignore:.*fork.*:DeprecationWarning")
@pytest.mark.slow
def test_a_kill_at_any_line_of_a_save_leaves_a_sound_checkpoint(tmp_path):
    found = set()
    for line in range(1000):
        checkpoints = filled(tmp_path / str(line), 1, 2)
        if (pid := os.fork()) == 0:
            left = iter(range(line))

            def trace(frame, event, argument, left=left):
                if frame.f_code.co_name not in ("save", "draft_folder", "commit", "remove_folder"):
                    return None
                if next(left, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace

            try:
                sys.settrace(trace)
                checkpoints.save(3, {"weights": torch.tensor([3.0])})
            finally:
                os._exit(0)
        killed = os.waitpid(pid, 0)[1] != 0
        latest = checkpoints.latest()
        assert latest.state["weights"][0] == latest.step
        found.add((latest.step, killed))
        assert sorted(os.listdir(filled(checkpoints.folder, 4, 5).folder)) == [
            "step-00000004",
            "step-00000005",
        ]
        if not killed:
            break
    assert found == {(2, True), (3, True), (3, False)}


def test_a_full_disk_leaves_the_last_good_one(tmp_path):
    checkpoints, limits = filled(tmp_path, 1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(potluck.Error, match="step 2 could not be written"):
            filled(tmp_path, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["step-00000001"]
    assert checkpoints.latest().step == 1


def test_two_runs_cannot_share_a_folder(tmp_path):
    with Checkpoints(tmp_path).claimed(), pytest.raises(potluck.Error, match="Another run"):
        potluck.train(
            toy.mlp(), toy.points(), toy.squared_error, steps=1, checkpoint_dir=tmp_path, devices="cpu"
        )


def test_a_version_1_checkpoint_still_resumes(tmp_path):
    shutil.copytree(Path(__file__).with_name("checkpoint-v1"), tmp_path, dirs_exist_ok=True)
    assert json.loads((tmp_path / "step-00000003" / "state.json").read_text())["version"] == 1
    options = {"batch_size": 5, "steps": 7, "optimizer": toy.adamw, "scheduler": toy.decay}
    model, data = toy.mlp(2), toy.points()
    result = potluck.train(
        model,
        data,
        toy.squared_error,
        shuffle=False,
        checkpoint_dir=tmp_path,
        devices="cpu",
        verbose=False,
        **options,
    )
    assert result.resumed_from == 3
    toy.assert_same(
        result.model, result.loss_history, toy.plain_loop(model, data, toy.squared_error, **options)
    )


@pytest.mark.parametrize("renames", range(3))
def test_saving_a_step_again_never_leaves_the_folder_without_it(tmp_path, monkeypatch, renames):
    checkpoints, left, rename = filled(tmp_path, 1), iter(range(renames)), os.rename

    def dying(*paths):
        if next(left, None) is None:
            raise SystemExit
        rename(*paths)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "rename", dying)
        patch.setattr(os, "replace", dying)
        checkpoints.save(1, {"position": 5})
    assert checkpoints.latest().state["position"] == (1234 if renames < 2 else 5)
    assert sorted(os.listdir(filled(tmp_path, 2, 3, 4).folder)) == ["step-00000003", "step-00000004"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's list of mappings")
def test_weights_are_read_from_the_file_and_none_stays_mapped(tmp_path, request):
    gc.disable()  # A reference cycle would otherwise show only now and then.
    request.addfinalizer(gc.enable)
    options = {"devices": "cpu", "checkpoint_dir": tmp_path, "verbose": False}
    potluck.train(toy.mlp(), toy.points(), toy.squared_error, steps=1, **options)
    weights = Checkpoints(tmp_path).latest().state["model"]
    assert all(map(Mappings().find, weights.values()))
    del weights

    def on_step(record):
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()

    potluck.train(toy.mlp(), toy.points(), toy.squared_error, steps=2, on_step=on_step, **options)
