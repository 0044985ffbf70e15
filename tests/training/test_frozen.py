"""Frozen weights: shared with the caller and between workers, and known to checkpoints by their digests."""

import copy
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from backends.vulkan.conftest import driver  # noqa: F401
from torch import nn
from training import toy_models as toy

import potluck
from potluck import peers
from potluck.distributed.process_group import ProcessGroup
from potluck.torch_private import storage_address
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.parallel.torchrun import _common_start
from potluck.training.settings import Settings
from potluck.training.task import TrainingTask
from potluck.weights import digests
from potluck.weights.mappings import Mappings

OPTIONS = {"batch_size": 5, "optimizer": toy.adamw}


def frozen_mlp(path=None, width=8, nudge=0.0):
    """Its middle layer is frozen, and with a `path` is mapped from that file."""
    model = toy.mlp(width)
    with torch.no_grad():
        model[2].weight.copy_(torch.arange(width**2).double().cos().view(width, width) / width)
        model[2].weight[1, 1] += nudge
    if path is not None:
        if not path.exists():
            safetensors.torch.save_file(model[2].state_dict(), path)
        model[2].load_state_dict(safetensors.torch.load_file(path), assign=True)
    model[2].requires_grad_(False)
    return model


def train(model, loss_fn=toy.squared_error, **options):
    options = OPTIONS | {"steps": 3, "devices": "cpu", "shuffle": False, "verbose": False} | options
    return potluck.train(model, toy.points(), loss_fn, **options)


def writing(model, batch):
    model[2].weight.data.neg_()
    return toy.squared_error(model, batch)


@pytest.fixture(params=["mapped", "anonymous"])
def model(request, tmp_path):
    return frozen_mlp(tmp_path / "base.safetensors" if request.param == "mapped" else None)


def test_frozen_weights_are_not_copied_yet_writing_the_result_leaves_the_callers_alone(model, tmp_path):
    before = model[2].weight.clone()
    ours, theirs = train(model, checkpoint_dir=tmp_path / "run").model[2].weight, model[2].weight
    if where := Mappings().find(theirs):
        assert Mappings().find(ours) == where
    else:
        assert storage_address(ours) == storage_address(theirs)
    ours.data += 1  # as peft merges an adapter
    assert theirs.equal(before)
    theirs.data += 2
    assert ours.equal(before + 1)


def test_a_frozen_weight_that_the_forward_pass_writes_is_saved_and_the_callers_stays(model, tmp_path):
    before = model[2].weight.clone()
    train(model, writing, checkpoint_dir=tmp_path / "run")
    result = train(model, writing, checkpoint_dir=tmp_path / "run", steps=5)
    assert model[2].weight.equal(before)
    expected = toy.plain_loop(model, toy.points(), writing, steps=5, **OPTIONS)
    toy.assert_same(result.model, result.loss_history, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("options", [{"devices": "cpu", "recompute": True}, {"devices": "vulkan:0"}], ids=str)
def test_a_compiled_step_copies_no_frozen_weight_on_the_host(options):
    model, data = frozen_mlp().float(), toy.points(dtype=torch.float32)
    result = potluck.train(model, data, toy.squared_error, steps=2, verbose=False, **options)
    assert storage_address(result.model[2].weight) == storage_address(model[2].weight)


def test_a_mapped_weight_that_the_caller_has_changed_is_not_taken_from_its_file(tmp_path):
    model = frozen_mlp(tmp_path / "base.safetensors")
    model[2].weight.data[0, 0] = 7
    assert train(model).model[2].weight[0, 0] == 7


def test_a_checkpoint_holds_a_files_digest_and_resumes_only_on_the_same_weights(tmp_path):
    run = tmp_path / "run"
    train(frozen_mlp(tmp_path / "base.safetensors"), checkpoint_dir=run)
    state = Checkpoints(run).latest().state
    assert set(state["base"]) == {"2.weight", "2.bias"} and not state["base"].keys() & state["model"].keys()
    with pytest.raises(potluck.Error, match=r"another base: the frozen weight 2\.weight differs"):
        train(frozen_mlp(tmp_path / "other.safetensors", nudge=1e-12), checkpoint_dir=run, steps=4)
    for steps, same in (4, frozen_mlp(tmp_path / "moved.safetensors")), (5, frozen_mlp()):
        result = train(same, checkpoint_dir=run, steps=steps)
        expected = toy.plain_loop(same, toy.points(), toy.squared_error, steps=steps, **OPTIONS)
        assert result.resumed_from == steps - 1
        toy.assert_same(result.model, result.loss_history, expected)


def test_frozen_weights_of_no_file_come_back_from_the_checkpoint(tmp_path):
    first = train(frozen_mlp(), checkpoint_dir=tmp_path)
    resumed = train(frozen_mlp(nudge=1), checkpoint_dir=tmp_path, steps=4)
    assert resumed.model[2].weight.equal(first.model[2].weight)


def test_a_version_2_checkpoint_still_resumes(tmp_path):
    shutil.copytree(Path(__file__).with_name("checkpoint-v2"), tmp_path, dirs_exist_ok=True)
    assert json.loads((tmp_path / "step-00000003" / "state.json").read_text())["version"] == 2
    options = {"checkpoint_dir": tmp_path, "eval_data": toy.points(4), "eval_every": 1}
    assert train(stored_model(), patience=9, **options).best_step in (1, 2, 3)
    result = train(stored_model(), steps=7, **options)
    assert result.resumed_from == 3
    expected = toy.plain_loop(stored_model(), toy.points(), toy.squared_error, steps=7, **OPTIONS)
    toy.assert_same(result.model, result.loss_history, expected)


def stored_model():
    """Its frozen weights are the same to the last bit on every machine."""
    model = toy.mlp(2)
    model[2].load_state_dict({"weight": torch.tensor([[1, 0.5], [-0.25, 2]]), "bias": torch.ones(2)})
    model[2].requires_grad_(False)
    return model


def test_a_file_is_read_once_for_its_digest_and_again_when_it_has_changed(tmp_path, monkeypatch):
    path, read, hashed = tmp_path / "base.safetensors", [], digests._sha256
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    monkeypatch.setattr(digests, "_sha256", lambda tensors: read.append(1) or hashed(tensors))

    def digest():
        return digests.digest([frozen_mlp(path)[2].weight], Mappings())

    first, stat = digest(), path.stat()
    assert digest() == first and len(read) == 1
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # The same file, size and date, as `cp -p` leaves.
        with path.open("r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(bytes(8))
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert digest() != first


def common_start(models):
    """What torchrun's processes do before the first step, and the names of the weights that they send."""
    store, sent = dist.HashStore(), set()

    class Watched(ProcessGroup):
        def share(self, state, source):
            sent.update(k for k, v in state.items() if torch.is_tensor(v)) if type(state) is dict else None
            return super().share(state, source)

    def join(rank):
        group = Watched(rank, 2)
        group.connect(store, {"hostname": "127.0.0.1"}, 20, None, 1)
        try:
            _common_start(TrainingTask(models[rank], [0], toy.squared_error, Settings(steps=1), None), group)
        finally:
            group.close(cleanly=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(join, range(2)))
    return sent


def test_under_torchrun_frozen_weights_are_compared_and_not_sent(tmp_path):
    assert common_start([frozen_mlp(), frozen_mlp()]) == {"0.weight", "0.bias", "3.weight", "3.bias"}
    with pytest.raises(potluck.Error, match="Rank 1 has another base"):
        common_start([frozen_mlp(tmp_path / "a"), frozen_mlp(tmp_path / "b", nudge=1e-12)])
    drawn = [frozen_mlp(), frozen_mlp(nudge=1)]
    with pytest.warns(UserWarning, match="all take rank 0's"):
        common_start(drawn)
    assert drawn[1][2].weight.equal(frozen_mlp()[2].weight)


def memory_of(tensor):
    """The mapping in which a tensor lies: its file's inode and name, and its kB that no other process has."""
    for block in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        span, _, _, _, inode, *name = block.partition("\n")[0].split()
        first, last = (int(end, 16) for end in span.split("-"))
        if first <= storage_address(tensor) < last:
            return inode, "".join(name[:1]), int(re.search(r"Anonymous: +(\d+)", block)[1])


@pytest.mark.slow
def test_two_workers_share_one_copy_of_frozen_weights_and_send_none_back(tmp_path):
    path = tmp_path / "base.safetensors"
    model = frozen_mlp(path, width=512)
    model.insert(3, frozen_mlp(width=512)[2])
    notes = tmp_path / "notes"
    notes.mkdir()

    def loss_fn(model, batch):
        if model.training:
            (notes / str(os.getpid())).write_text(json.dumps([memory_of(model[i].weight) for i in (2, 3)]))
        return toy.squared_error(model, batch)

    result = train(model, loss_fn, devices="cpu,cpu", shares=[1, 1], checkpoint_dir=tmp_path / "run")
    first, second = (json.loads(note.read_text()) for note in notes.iterdir())
    assert first[0] == second[0] == [str(path.stat().st_ino), str(path), 0]
    assert first[1][:2] == second[1][:2] and first[1][1] == "/memfd:potluck"
    assert max(first[1][2], second[1][2]) < 200  # The trained weights, and not the frozen 2,048 kB.
    assert storage_address(result.model[3].weight) == storage_address(model[3].weight)
    expected = toy.plain_loop(model, toy.points(), toy.squared_error, steps=3, **OPTIONS)
    toy.assert_same(result.model, result.loss_history, expected)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    import transformers
    from models.tiny_models import byte_pair_tokenizer

    folder, tokenizer = tmp_path_factory.mktemp("bases"), byte_pair_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)
    model = toy.seeded(lambda: transformers.LlamaForCausalLM(config), torch.bfloat16)
    potluck.save(model, tokenizer, folder / "folder")
    for kind in ("q8_0", "q4_0"):
        potluck.save(model, tokenizer, folder / f"{kind}.gguf", quantize=kind)
    return folder


def adapted(source, **options):
    import peft

    base = potluck.load(source, **options)[0]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear"))


TEXTS = [{"input_ids": row, "labels": row} for row in (torch.arange(8 * 12).view(8, 12) * 7 % 300)]
TUNING = {"batch_size": 4, "optimizer": toy.sgd, "verbose": False}


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_an_adapter_on_a_gguf_file_trains_as_on_the_unpacked_weights(files, tmp_path, devices):
    model = adapted(files / "q4_0.gguf")
    dense = copy.deepcopy(model)
    for module in dense.modules():
        if hasattr(weight := module._parameters.get("weight"), "blocks"):
            module.weight = nn.Parameter(weight.dequantize(), requires_grad=False)
    options = {"checkpoint_dir": tmp_path, "shuffle": False, **TUNING}
    potluck.train(model, TEXTS, steps=2, devices=devices, **options)
    result = potluck.train(model, TEXTS, steps=4, devices="cpu", **options)
    expected, losses = toy.plain_loop(
        dense, TEXTS, lambda model, batch: model(**batch).loss, steps=4, batch_size=4, optimizer=toy.sgd
    )
    assert result.loss_history == pytest.approx(losses, abs=1e-5)
    for name, parameter in expected.named_parameters():
        if parameter.requires_grad:
            torch.testing.assert_close(result.params[name], parameter, rtol=0, atol=1e-6)
    with pytest.raises(potluck.Error, match="another base"):
        potluck.train(adapted(files / "q8_0.gguf"), TEXTS, steps=5, devices="cpu", **options)


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("source", "options"),
    [("q8_0.gguf", {}), ("folder", {}), ("folder", {"dtype": "float32"}), ("folder", {"quantize": "q8_0"})],
)
def test_a_loaded_base_is_neither_copied_nor_saved(files, tmp_path, source, options, devices):
    model = adapted(files / source, **options)
    result = potluck.train(model, TEXTS, steps=1, devices=devices, checkpoint_dir=tmp_path, **TUNING)
    assert all("lora_" in name for name in Checkpoints(tmp_path).latest().state["model"])
    mappings = Mappings()
    for ours, theirs in zip(result.model.parameters(), model.parameters(), strict=True):
        if not ours.requires_grad:
            pair = [getattr(weight, "blocks", weight) for weight in (ours, theirs)]
            assert len({mappings.find(weight) or storage_address(weight) for weight in pair}) == 1


@pytest.mark.slow
def test_peers_train_an_adapter_and_notice_another_base(files, tmp_path):
    model, data = adapted(files / "q4_0.gguf"), [TEXTS[:4], TEXTS[4:]]
    options = {"devices": "cpu", "checkpoint_dir": tmp_path, **TUNING}
    peers.simulate(model, data, steps=2, **options)
    first, second = peers.simulate(model, data, steps=4, **options)
    assert first.resumed_from == 2 and first.eval_history[-1].loss < first.eval_history[0].loss
    assert all("lora_" in name for name in Checkpoints(tmp_path / "peer-0").latest().state["model"])
    assert all(p.equal(second.params[name]) for name, p in first.params.items() if p.requires_grad)
    with pytest.raises(potluck.Error, match="frozen weights"):
        peers.simulate([model, adapted(files / "q8_0.gguf")], data, steps=1, devices="cpu", **TUNING)
