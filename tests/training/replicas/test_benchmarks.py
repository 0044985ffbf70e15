"""The benchmarks of training on Vulkan, at sizes that a software driver can take."""

import json
import sys

import pytest
from training.replicas.architectures import gpt2

from potluck.cli.app import main
from potluck.optim.kernels import vulkan_plan


@pytest.fixture
def bench(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["potluck", "bench", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


def test_the_shader_passes_beside_the_hosts_kernel(bench):
    status, out, _ = bench("adamw --device vulkan:0 --size 140001 --steps 2 --compare")
    assert status == 0 and "\nPASS\n" in out and "the shader on" in out and "potluck on" in out


def test_a_shader_that_steps_a_little_too_far_fails(bench, monkeypatch):
    pack = vulkan_plan.pack_rules
    monkeypatch.setattr(
        vulkan_plan, "pack_rules", lambda rules: pack([r._replace(lr=1.01 * r.lr) for r in rules])
    )
    status, out, _ = bench("adamw --device vulkan:0 --size 5000 --steps 1 --json")
    assert status == 1 and json.loads(out)["result"] == "FAIL"


def test_a_small_step_is_timed_beside_torchs(bench):
    status, out, _ = bench("train-vulkan --case small --rounds 1 --steps 3")
    assert status == 0 and out.count("speed") == 2


@pytest.mark.gpu
def test_a_language_models_steps_are_timed_beside_torchs(bench, tmp_path):
    gpt2().save_pretrained(tmp_path)
    flags = f"--model {tmp_path} --batch-size 3 --length 40 --rounds 1 --json"
    status, out, _ = bench(f"train-vulkan --case fp32 --case mixed {flags}")
    rows = json.loads(out)
    assert status == 0 and len(rows) == 4 and all(row["ours"] > 0 and row["theirs"] > 0 for row in rows)


@pytest.mark.gpu
def test_memory_grows_no_faster_than_the_length(bench, monkeypatch):
    monkeypatch.setattr("potluck.bench.training.vulkan._LONG_MODEL", "random:tiny")
    status, out, _ = bench("train-vulkan --case memory --length 128 --json")
    (row,) = json.loads(out)
    assert status == 0 and 4 < row["ours"] <= 8.5 and row["theirs"] > 1


@pytest.mark.gpu
def test_the_curve_with_a_vulkan_worker_is_the_rivals_own(bench):
    status, out, _ = bench("train-vulkan --case curve --batch-size 1 --length 8 --steps 10 --json")
    (row,) = json.loads(out)
    assert status == 0 and row["ours"] == pytest.approx(row["theirs"], rel=0.01) and row["ours"] < 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train-vulkan --case fast", "fp32, mixed, memory, small, curve"),
        ("train-vulkan --device cpu", '--device takes "vulkan:N"'),
        ("adamw --device vulkan:0 --instructions AVX2", "picks a CPU kernel"),
    ],
)
def test_a_mistake_prints_one_message(bench, line, message):
    status, _, err = bench(line)
    assert status == 2 and message in err
