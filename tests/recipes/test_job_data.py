"""The data of a job: its length, its packing and its splits, as the flags choose them."""

import csv
import random
from dataclasses import replace

import pytest
import torch
from backends.vulkan.conftest import driver, no_validation_message  # noqa: F401
from models.tiny_models import byte_pair_tokenizer, prose, save_gpt2
from recipes.test_finetune import Notes, metrics, run
from safetensors.torch import load_file
from training.families import build

import potluck
from potluck.recipes.job import prepare_job
from potluck.recipes.options import JobOptions

pytestmark = pytest.mark.slow


def write_table(path, words, header=("question", "answer")):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *((prose(2, i), prose(n, -i)) for i, n in enumerate(words))])
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_gpt2(tmp_path_factory.mktemp("base"), n_positions=2048)


@pytest.fixture
def options(base, tmp_path):
    data = write_table(tmp_path / "a.csv", random.Random(0).choices(range(1, 40), k=24))
    flags = {"lora": 2, "steps": 2, "lr": 1e-2, "warmup_steps": 0, "optimizer": "adamw", "devices": "cpu"}
    return JobOptions(model=str(base), data=data, out=tmp_path / "out", **flags)


def changed(options, name, **changes):
    """The options of another run, once it has run."""
    run(options := replace(options, out=options.out.with_name(name), **changes))
    return options


def assert_same_training(one, other):
    assert metrics(one, "loss") == pytest.approx(metrics(other, "loss"), rel=1e-5)
    assert metrics(one, "eval_loss")[-1] == pytest.approx(metrics(other, "eval_loss")[-1], rel=1e-5)
    ours, theirs = (load_file(each.out / "adapter_model.safetensors") for each in (one, other))
    ours, theirs = (torch.cat([each[name].flatten() for name in ours]) for each in (ours, theirs))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_with_lora_no_example_is_cut_that_the_model_can_read(options, tmp_path):
    write_table(options.data, [3, 400, 5, 9])
    with prepare_job(options, Notes()) as job:
        assert not job.data.store.divided and 400 < job.data.store.seq_len == job.data.store.longest
    with prepare_job(replace(options, lora=None), notes := Notes()) as job:
        assert job.samples.seq_len == 256 and job.data is job.samples.examples and "in pieces: 1" in notes[-1]
    with prepare_job(replace(options, model=str(save_gpt2(tmp_path / "short"))), Notes()) as job:
        assert job.samples.seq_len == 32 and job.data.store.divided


# Compiling a model's shaders takes a software driver long, and tests/training gives it packed rows already.
@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("vulkan:0", "cuda:0"))]
)
def test_packed_rows_train_as_their_examples_do_unpacked(options, device, request):
    if device.startswith("vulkan"):
        request.getfixturevalue("driver")
    options = replace(options, batch_size=20, held_out=4, precision="fp32")  # Each step has all examples.
    with prepare_job(options, Notes()) as job:
        assert job.batch_size == len(job.data) < 15
    assert_same_training(changed(options, "packed", devices=device), changed(options, "padded", pack=False))


def test_no_layout_changes_the_dropout_of_packed_rows(options, tmp_path):
    noisy = save_gpt2(tmp_path / "noisy", n_positions=256, resid_pdrop=0.2, attn_pdrop=0.2)
    options = replace(options, model=str(noisy), lora_dropout=0.3)
    whole = changed(options, "whole")
    assert_same_training(whole, changed(options, "divided", micro_batch_size=1, recompute="always"))
    assert_same_training(whole, changed(options, "shared", devices="cpu,cpu", shares="2,1"))


def test_a_packed_run_resumes_exactly_and_only_packed(options):
    options = replace(options, steps=4)
    run(options, stop_at=2)
    with pytest.raises(potluck.Error, match="--pack is True there"):
        run(replace(options, pack=False))
    assert run(options).resumed_from == 2
    assert metrics(options, "loss") == metrics(changed(options, "unbroken"), "loss")


def test_a_model_that_mixes_examples_is_not_packed_and_says_so(options, tmp_path):
    build("CausalLM/bloom", vocab_size=320)[0].save_pretrained(tmp_path / "bloom")
    byte_pair_tokenizer().save_pretrained(tmp_path / "bloom")
    with prepare_job(replace(options, model=str(tmp_path / "bloom")), notes := Notes()) as job:
        assert "positions" not in job.samples.collate_fn([job.data[0]]) and job.batch_size == 8
    assert "so they are not packed" in notes[-1]


def test_the_validation_split_is_evaluated_on_and_columns_reach_it(options, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for split, count in {"train": 9, "valid": 70, "test": 2}.items():
        write_table(folder / f"{split}.csv", [3] * count, header=("Frage", "Antwort"))
    options = replace(options, data=folder, columns="question=Frage,answer=Antwort")
    with prepare_job(options, notes := Notes()) as job:
        assert (len(job.samples.examples), len(job.samples.eval_examples)) == (9, 64)
        assert list(job.sources.files_read())[1] == 'the question from "Frage", the answer from "Antwort"'
    assert notes[0] == "Training on the split train, and evaluating on validation. Left out: test."
    with prepare_job(replace(options, held_out=2), Notes()) as job:
        assert (len(job.samples.examples), len(job.samples.eval_examples)) == (7, 2)


def test_a_text_column_beside_answers_is_pointed_out(options):
    options.data.write_text("instruction,output,text\ncat,red,cat is red\n")
    with prepare_job(options, notes := Notes()):
        assert notes[0].endswith("give --columns question=instruction,answer=output.")
