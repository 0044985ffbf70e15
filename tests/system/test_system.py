import mmap
import multiprocessing
import os
import subprocess
import sys
from pathlib import PurePath

import psutil
import pytest
import torch

import potluck
from potluck.recipes.folder import RunFolder
from potluck.system import files, host, processes, remedies, terminal
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.reading import loaders


@pytest.mark.parametrize("kind", [RunFolder, Checkpoints])
def test_a_folder_serves_one_run_at_a_time(kind, tmp_path):
    for _ in range(2):
        with kind(tmp_path).claimed(), pytest.raises(potluck.Error, match="Another run"):
            kind(tmp_path).claimed().__enter__()


def test_a_write_to_a_mapping_reaches_neither_the_file_nor_another_mapping(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"abc")
    with path.open("rb") as file:
        one, other = files.map_privately(file.fileno()), files.map_privately(file.fileno())
    one[:1] = b"x"
    assert (one[:], other[:], path.read_bytes()) == (b"xbc", b"abc", b"abc")


@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limit_bounds_the_available_memory(version, tmp_path, monkeypatch):
    new = version == 2
    (listing := tmp_path / "cgroup").write_text("3:cpu:/\n" + ("0::/jobs/7" if new else "4:memory:/jobs/7"))
    names = ("memory.max", "memory.current") if new else ("memory.limit_in_bytes", "memory.usage_in_bytes")
    total = "" if new else "total_"
    for folder, limit in ("jobs", 9000), ("jobs/7", "max" if new else 2**63):
        (place := tmp_path / ("" if new else "memory") / folder).mkdir(parents=True)
        (place / names[0]).write_text(f"{limit}\n")
        (place / names[1]).write_text("5000\n")
        (place / "memory.stat").write_text(f"anon 4700\n{total}active_file 100\n{total}inactive_file 200\n")
    monkeypatch.setattr(host, "_OWN_CGROUPS", listing)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    assert host.available_memory() == 4300


def test_memory_that_this_process_fills_counts_as_held():
    before = host.held_memory()
    with mmap.mmap(-1, 64 << 20, access=mmap.ACCESS_COPY) as fresh:  # malloc may give what is held already.
        torch.frombuffer(fresh, dtype=torch.uint8).fill_(1)
        assert host.held_memory() - before == pytest.approx(len(fresh), rel=0.25)


@pytest.mark.skipif(sys.platform == "win32", reason="its pipes take a message whole")
def test_a_silent_pipe_is_an_error_and_not_a_hang():
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, pytest.raises(BlockingIOError):
        processes.limit_reads(ours.fileno(), 1)
        ours.recv()


@pytest.mark.slow
def test_a_group_ends_with_all_that_its_leader_started():
    script = (
        "import subprocess, sys, time; from potluck.system.processes import lead_group; lead_group(); "
        "child = subprocess.Popen([sys.executable, '-c', 'print(flush=True); import time; time.sleep(99)']); "
        "time.sleep(99)"
    )
    with processes.start_python(["-c", script], [], leads=True, stdout=subprocess.PIPE) as leader:
        leader.stdout.readline()
        started = psutil.Process(leader.pid).children(recursive=True)
        processes.end_group(leader.pid)
    alive = psutil.wait_procs(started, timeout=3)[1]
    assert started and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


@pytest.mark.slow
@pytest.mark.skipif(not processes.FORKS, reason="test_commands.py covers it")
def test_workers_that_are_not_forked_train_as_one_does(monkeypatch):
    monkeypatch.setattr(processes, "FORKS", False)
    model, data = torch.nn.Linear(4, 1), list(torch.randn(64, 4))

    def loss_fn(model, batch):
        assert os.getpid() == caller or len(sys.orig_argv) == 5  # A fork would lack the last, its rank.
        return model(batch).square().mean()

    caller = os.getpid()
    one, two = (potluck.train(model, data, loss_fn, steps=3, devices=d) for d in ("cpu", "cpu,cpu"))
    assert two.loss_history == pytest.approx(one.loss_history, rel=1e-5)


def test_without_fork_a_loaders_workers_are_left_out_with_a_warning(monkeypatch):
    monkeypatch.setattr(loaders, "FORKS", False)
    loader = torch.utils.data.DataLoader(list(torch.randn(8, 4)), num_workers=1)
    with pytest.warns(UserWarning, match="num_workers is used only on Linux"):
        potluck.train(torch.nn.Linear(4, 1), loader, lambda m, x: m(x).mean(), steps=1, devices="cpu")


def test_on_macos_the_sdks_loader_comes_before_homebrews(monkeypatch, tmp_path):
    for variable in ("HOMEBREW_PREFIX", "VULKAN_SDK"):
        (loader := tmp_path / variable / "lib" / "libvulkan.1.dylib").parent.mkdir(parents=True)
        loader.touch()
        monkeypatch.setenv(variable, str(tmp_path / variable))
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "darwin")
            found = remedies.vulkan_loader()
        assert PurePath(found) == loader


def test_commands_for_windows_keep_text_as_text(monkeypatch):
    monkeypatch.setattr(terminal, "_WINDOWS", True)
    words = [r"C:\runs\a.gguf", "my run", "it's $(calc)"]
    assert list(map(terminal.quote, words)) == [r"C:\runs\a.gguf", '"my run"', "'it''s $(calc)'"]
    assert terminal.writing(['FROM "a"', "it's"], "f").endswith(""" f -Value 'FROM "a"', 'it''s'""")
