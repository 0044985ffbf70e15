"""`potluck bench finetune`, at sizes that take seconds."""

from dataclasses import replace
from pathlib import Path

import pytest

import potluck
from potluck.bench.finetune import quality, speeds, streaming
from potluck.bench.finetune.trials import Silent, time_command
from potluck.bench.generation.llama_cpp import write_model
from potluck.recipes.finetune import run_job
from potluck.recipes.job import prepare_job
from potluck.recipes.options import JobOptions

pytestmark = pytest.mark.slow


@pytest.mark.sweep
def test_every_case_gives_its_rows():
    setup = speeds.Setup("tiny", ["cpu"], "1GiB", batch_size=2, length=128, steps=3, rival=True)
    rows = {row.case.removeprefix("tiny, "): row for row in speeds.rows(speeds.CASES, setup)}
    assert len(rows) == 6 and all(row.ours > 0 for row in rows.values())
    assert rows["chats of 40 to 400 tokens"].theirs == rows["full rows"].ours


def test_a_command_that_fails_is_reported_with_its_message(tmp_path):
    with pytest.raises(potluck.Error, match=r"missing\.txt"):
        time_command(JobOptions(data=tmp_path / "missing.txt", out=tmp_path / "run", devices="cpu"))


def test_the_held_out_loss_is_pefts_on_the_dequantized_model(tmp_path):
    write_model("tiny", tmp_path / "tiny.gguf")
    (row,) = quality.rows(str(tmp_path / "tiny.gguf"), "cpu", steps=4)
    gain = float(row.detail.split()[0]) - row.theirs
    assert gain > 0.01 and abs(row.ours - row.theirs) < gain / 10


@pytest.mark.sweep
def test_streaming_reports_the_link_and_each_job_beside_one_with_no_limit():
    cases = [
        streaming.Case("QLoRA", True, 2, 32, 1 << 30, 0.8),
        streaming.Case("all", False, 1, 32, 1 << 30, None),
    ]
    link, adapter, _, whole, _ = streaming.rows("tiny", ["cpu"], 3, cases)
    assert link.unit == "GB/s" and min(link.ours, adapter.ours, adapter.theirs, whole.ours) > 0
    assert (adapter.target, whole.theirs) == (0.8, None)


@pytest.mark.parametrize("length", [128, 77])
def test_the_job_on_full_rows_has_no_short_one(length, tmp_path):
    full, _ = speeds.jobs(speeds.Setup("tiny", ["cpu"], None, 2, length, steps=3, rival=False), tmp_path)
    write_model("tiny", Path(full.model), mix="Q4_K_M")
    records = []
    with prepare_job(replace(full, devices="cpu", out=tmp_path / "run", steps=8), Silent()) as job:
        run_job(job, potluck.train, on_step=records.append)
    assert [record.count for record in records] == [2 * length] * 8
