import json
import shutil
import subprocess
import sys

import pytest
import torch
from backends.vulkan.harness import needs

from potluck.bench.generation import llama_cpp
from potluck.bench.generation.trials import EAGER, Request, Trial
from potluck.bench.harness.models import random_model
from potluck.devices.vulkan.adapters import adapters

SMALL = "-m potluck bench generate --model tiny --depth 16 --tokens 3 --rounds 1 --json"


def bench(flags):
    return subprocess.run([sys.executable, *SMALL.split(), *flags.split()], capture_output=True, text=True)


def test_a_trial_times_each_request_of_each_side():
    requests = {"prompt": Request(9), "sampled": Request(4, 3, {"top_p": 0.5})}
    sides = Trial("tiny", "cpu", True, {"bf16": requests, EAGER: requests}, rounds=1).measure()
    assert list(sides["bf16"]) == list(sides[EAGER]) == list(requests)
    assert all(speed > 0 for speeds in sides.values() for speed in speeds.values())


def test_the_gguf_file_has_the_weights_of_the_model_that_it_stands_beside(tmp_path):
    gguf = pytest.importorskip("gguf")
    llama_cpp.write_model("tiny", tmp_path / "tiny.gguf")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    assert {each.name: each.data.shape for each in gguf.GGUFReader(tmp_path / "tiny.gguf").tensors} == {
        names.get_name(name, [".weight"]): weight.shape
        for name, weight in random_model("tiny", torch.float16).named_parameters()
    }


@pytest.mark.slow
@pytest.mark.sweep
def test_vulkans_rows_stand_beside_llama_cpp_or_say_how_to_get_it(monkeypatch):
    needs(adapters(), "a Vulkan driver")
    if adapters()[0].type == "software":  # llama.cpp passes over such a device unless it is named.
        monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    ended = bench("--device vulkan:0 --rows rivals,sampling")
    assert ended.returncode == 0, ended.stderr
    rows, installed = json.loads(ended.stdout), bool(shutil.which("llama-bench"))
    cases = ["a prompt of 2", "a prompt of 16", "decoding", "decoding after 16"]
    assert [row["case"] for row in rows[:4]] == [f"tiny, {case}" for case in cases]
    assert [row["rival"] for row in rows] == ["llama.cpp" * installed] * 4 + ["greedy"] * 2
    assert rows[4]["theirs"] == rows[2]["ours"] > 0
    assert ("Install llama.cpp" in ended.stderr) != installed


@pytest.mark.slow
def test_both_sides_run_one_quantized_file_on_the_cpu(llama_cpp):
    ended = bench("--device cpu --rows quantized")
    assert ended.returncode == 0, ended.stderr
    rows = json.loads(ended.stdout)
    cases = ["a prompt of 2", "a prompt of 16", "decoding", "decoding after 16"]
    assert [row["case"] for row in rows] == [f"tiny, {case}, Q4_K_M" for case in cases]
    assert all(row["rival"] == "llama.cpp" and min(row["ours"], row["theirs"]) > 0 for row in rows)
