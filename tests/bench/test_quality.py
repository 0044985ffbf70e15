import json
import math
from dataclasses import replace

import pytest
import typer
from models.tiny_models import prose, save_gpt2
from typer.testing import CliRunner

from potluck import Error
from potluck.bench import quality
from potluck.bench.quality_data import word_samples
from potluck.cli.benchmarks.quality import register
from potluck.models.small_model import Shape


@pytest.fixture
def text(tmp_path):
    (tmp_path / "data.txt").write_text(prose(2000), "utf-8")
    return tmp_path / "data.txt"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_runs_differ_only_in_what_they_name(text, device):
    shape = Shape(32, width=64, hidden=128, layers=1)
    samples = word_samples(text, vocabulary=32, seq_len=8)
    study = quality.Study(model=shape, samples=samples, device=device, steps=12, batch_size=4)
    (row,) = quality.compare(study, [3e-3], 2, on_run=lambda run, loss: None)
    assert row.losses["log"][1] == pytest.approx(
        quality.train_once(study, quality.Run(3e-3, "log", 1)), abs=1e-4
    )
    on_cpu = quality.train_once(replace(study, device="cpu"), quality.Run(3e-3, "fp32", 0))
    assert row.losses["fp32"][0] == pytest.approx(on_cpu, rel=0.01)  # A GPU computes in bf16.
    assert len({loss for losses in row.losses.values() for loss in losses}) == 6
    # The first update comes from unrounded moments, so it is the same if the weights and the batch are.
    (row,) = quality.compare(replace(study, steps=1), [3e-3], 1, on_run=lambda run, loss: None)
    assert [row.excess("log"), row.excess("classic")] == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("log", "passed"), [(5.019, True), (5.021, False), (4.979, False), (math.nan, False)]
)
def test_the_default_format_must_be_within_the_tolerance(log, passed):
    assert quality.Outcome(1e-3, {"fp32": [4.9, 5.1], "log": [log, log], "classic": [9, 9]}).passed == passed


def test_the_new_model_has_ten_million_parameters():
    assert sum(parameter.numel() for parameter in quality.build_model(quality.SHAPE, 0).parameters()) >= 10**7


def test_too_little_text_is_refused(text):
    with pytest.raises(Error, match="20 are needed"):
        word_samples(text, vocabulary=32, seq_len=1000)


def test_the_command_fine_tunes_a_model_and_its_status_follows_the_verdict(text, tmp_path, monkeypatch):
    app = typer.Typer()
    register(app)
    flags = [
        "--data",
        str(text),
        "--model",
        str(save_gpt2(tmp_path / "model")),
        "--seq-len",
        "8",
        "--steps",
        "5",
    ]
    done = CliRunner().invoke(app, [*flags, "--device", "cpu", "--json"])
    assert done.exit_code == 0
    (row,) = json.loads(done.stdout)["rows"]
    assert row["log"] == pytest.approx(row["fp32"], abs=0.02)
    monkeypatch.setattr(quality, "TOLERANCE", 0.0)
    done = CliRunner().invoke(app, [*flags, "--device", "cpu"])
    assert done.exit_code == 1 and "FAIL" in done.stdout
