"""What the passes made of a trace is read from disk by the next program, and is never stale."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backends.vulkan.conftest import driver  # noqa: F401
from compiler.random_stacks import WIDTH, Stack, loss
from inference.tiny_models import assert_same, eager, llama, text
from torch import nn
from training.replicas.against_autograd import Pair

import potluck
from potluck.compiler import compile
from potluck.storage.cache import Cache


@pytest.fixture(autouse=True)
def entries(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: sorted(tmp_path.rglob("graph-*"))


@pytest.fixture
def folds(monkeypatch):
    """Grows whenever the passes over a whole graph run."""
    calls, fold = [], compile.fold
    monkeypatch.setattr(compile, "fold", lambda *arguments: calls.append(1) or fold(*arguments))
    return calls


class Model(nn.Module):
    def __init__(self, seed=0, activation=torch.tanh, factor=0.5, literal=(1.0, 2.0), width=2, tied=False):
        super().__init__()
        torch.manual_seed(seed)
        self.activation, self.factor, self.literal = activation, factor, literal
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(2, width), nn.Linear(width, 2)) for _ in range(40)
        )
        if tied:
            self.layers[3] = self.layers[2]

    def forward(self, x):
        for layer in self.layers:
            x = x + self.activation(layer(x)) * self.factor * torch.tensor(self.literal) / x.shape[0]
        return x


def check(model, rows=3, device="cpu", dtype=torch.float32):
    x = torch.randn(rows, 2)
    with potluck.schedule(model, device, dtype=dtype) as program:
        assert_same(program(x), eager(model.to(dtype), x.to(dtype)))


def test_other_weights_literals_and_sizes_share_an_entry(folds, entries):
    check(Model())
    check(Model(seed=1))
    check(Model(literal=(3.0, -1.0)))
    check(Model(), rows=7)
    assert len(folds) == len(entries()) == 1


@pytest.mark.parametrize(
    "change", [{"activation": torch.sin}, {"factor": 0.25}, {"width": 3}, {"tied": True}]
)
def test_another_model_misses_the_entry(change, folds):
    check(Model())
    check(Model(**change))
    assert len(folds) == 2


def test_another_precision_or_device_misses_the_entry(folds, driver):  # noqa: F811
    check(Model())
    check(Model(), dtype=torch.float64)
    check(Model(), device="vulkan:0")
    assert len(folds) == 3


def test_generation_is_read_back(folds):
    model, prompts = llama(layers=4), text(2, 5)
    expected = model.generate(**prompts, max_new_tokens=3, do_sample=False)
    for _ in range(2):
        with potluck.schedule(model, "cpu") as program:
            assert torch.equal(program.generate(**prompts, max_new_tokens=3), expected)
    assert len(folds) == 1


@pytest.mark.slow
def test_a_training_step_is_read_back(folds, driver):  # noqa: F811
    for rows in (3, 4):
        with Pair(Stack(0), loss) as pair:
            pair.check(*torch.randn(2, rows, 5, WIDTH), seed=rows, tolerance=1e-3)
    assert len(folds) == 1  # The step that adds to gradients is made from the one that writes them.


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-40], lambda b: b.replace(b"0.5", b"0.7")])
def test_a_damaged_entry_is_made_again(damage, folds, entries):
    check(Model())
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    check(Model())
    check(Model())
    assert len(folds) == 2


def test_an_entry_that_makes_no_sense_is_made_again_and_never_run(monkeypatch, folds, tmp_path):
    written, write = [], Cache.write
    monkeypatch.setattr(Cache, "write", lambda *call: written.append(call) or write(*call))
    check(Model())
    ((cache, key, content),) = written
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')"
    nonsense = [
        b"\xff",
        b"null",
        b"[[], [], [], []]",
        b"[" * 100_000,
        content.replace(b"aten.tanh", b"aten.no"),
    ]
    for guard in (
        ["sympy", "Add", code],
        ["sympy", "sympify", code],
        ["sympy", "Mod", 1, 0],
        ["torch", "load"],
    ):
        nonsense.append(json.dumps([*json.loads(content)[:3], ["list", guard]]).encode())
    for each in nonsense:
        write(cache, key, each)
        check(Model())
    assert len(folds) == 1 + len(nonsense) and not marker.exists()


PROCESS = """
import torch, potluck
from compiler.random_stacks import WIDTH, Stack
from potluck.compiler import compile
fold = compile.fold
compile.fold = lambda *arguments: print("folded") or fold(*arguments)
print(potluck.schedule(Stack(0, also=["attention"]), "cpu")(torch.ones(2, 5, WIDTH))[0].tolist())
"""


@pytest.mark.slow
def test_two_processes_write_at_once_and_a_third_only_reads(entries):
    def start():
        paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        environment = os.environ | {"PYTHONPATH": paths}
        return subprocess.Popen([sys.executable, "-c", PROCESS], env=environment, stdout=subprocess.PIPE)

    writers = [process.communicate()[0].splitlines() for process in (start(), start())]
    (result,) = start().communicate()[0].splitlines()
    assert [b"folded", result] in writers and all(lines[-1] == result for lines in writers)
    assert len(entries()) == 1
