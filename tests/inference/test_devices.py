"""Layouts that mix kinds of device. Vulkan runs on whatever driver is there, a software one too."""

import copy
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from inference import tiny_models
from inference.tiny_models import assert_same, eager, inputs_for, llama, mlp, text, weight_bytes
from safetensors.torch import save_file
from torch import nn

import potluck
from potluck.backends.torch.cuda import CudaBackend
from potluck.ir.graph import Weight
from potluck.runtime.session import SHAPES
from potluck.runtime.tensors import allocate_tensors, download

GPU = pytest.param("cuda:0", marks=pytest.mark.gpu)


@pytest.fixture(params=["vulkan:0", GPU])
def device(request):
    return request.param


def test_a_model_runs_across_a_gpu_and_the_cpu_within_their_limits(device):
    model, limit = llama(), int(0.75 * weight_bytes(llama()))
    with potluck.schedule(model, devices=[device, "cpu"], memory=limit) as program:
        plan = program.reserve(**text())
        for _ in range(2):
            assert_same(program(**text()), eager(model, **text()))
    assert all(0 < peak <= limit for peak in plan.peak_bytes)
    assert not plan.fallbacks


def test_later_calls_allocate_nothing_and_never_overwrite_earlier_outputs(device, monkeypatch):
    model, inputs = mlp(), torch.randn(4, 3, 64)
    with potluck.schedule(model, devices=[device, device], placement={"1": 1}) as program:
        assert len(program.reserve(inputs[0]).splits) == 3
        for name in ("allocate", "bind"):
            monkeypatch.setattr(type(program._session.machine.backends[0]), name, None)
        outputs = [program(x) for x in inputs]
    assert_same(outputs, [eager(model, x) for x in inputs])


def test_shapes_take_turns_in_one_arena_from_several_threads(device):
    model, inputs = mlp(depth=2), [torch.randn(rows, 64) for rows in (1, 40, 3) * 8]
    expected = [eager(model, x) for x in inputs]
    with (
        potluck.shard(
            model, replicas=[[device, "cpu"], [device]], shares=[[1, 1], [1]], batch_shares=[1, 1]
        ) as program,
        ThreadPoolExecutor(4) as pool,
    ):
        assert_same(list(pool.map(program, inputs)), expected)


def test_what_a_device_lacks_runs_on_the_cpu_and_the_plan_says_so(device):
    def model(x):
        whole = (x * 4).long()
        lacking = torch.linalg.inv(x.double()) if device.startswith("vulkan") else whole @ whole
        return lacking.float() + x

    x = torch.eye(4) + torch.rand(4, 4) / 10
    with potluck.schedule(model, devices=device) as program:
        plan = program.plan(x)
        assert_same(program(x), model(x))
    assert plan.devices == [device, "cpu"]
    assert {split.device for split in plan.splits} == {0, 1}
    assert plan.fallbacks
    assert f"on cpu, since {device} lacks it" in str(plan)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.slow
@pytest.mark.sweep(keep=1)
def test_kinds_of_device_mix_in_one_group_and_generate_the_models_tokens(device, name):
    model = getattr(tiny_models, name)()
    with potluck.shard(model, replicas=[[device, "cpu", device]], shares=[1, 1, 1]) as program:
        expected = model.generate(**text(), max_new_tokens=6, pad_token_id=0)
        for _ in range(2):
            assert program.generate(**text(), max_new_tokens=6, pad_token_id=0).tolist() == expected.tolist()
        assert not program.plan_generation(2, 13).fallbacks


@pytest.mark.parametrize(
    ("layout", "ahead"),
    [
        (lambda model, device: potluck.schedule(model, device), True),
        (lambda model, device: potluck.shard(model, [[device, device]]), True),
        (lambda model, device: potluck.schedule(model, [device] * 2, placement={"model.layers.1": 1}), None),
        (lambda model, device: potluck.shard(model, [[device], [device]]), True),
    ],
    ids=["one device", "shards", "layers apart", "replicas"],
)
@pytest.mark.slow
@pytest.mark.sweep(keep=2)
def test_greedy_steps_run_ahead_of_the_host_where_they_can_and_give_the_same_tokens(device, layout, ahead):
    model = llama()
    ends = model.generate(**text(2, 40), max_new_tokens=4, pad_token_id=0)[[0, 1], [41, 43]].tolist()
    with layout(model, device) as program:
        for length, options in ((40, {"eos_token_id": ends}), (5, {}), (5, {"max_new_tokens": 1})):
            options = {**text(2, length), "max_new_tokens": 8, "pad_token_id": 0, **options}
            assert program.generate(**options).tolist() == model.generate(**options).tolist()
        assert ahead in (None, program._generator.engine.steps.keeps_tokens)


def test_the_host_holds_stored_weights_a_tensor_at_a_time(device, tmp_path, monkeypatch):
    model, x = mlp(depth=8), torch.randn(2, 64)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    expected, held, most, load = eager(model, x), weakref.WeakValueDictionary(), [], Weight.load

    def counted(weight):
        held[len(most)] = tensor = load(weight)
        most.append(len(held))
        return tensor

    monkeypatch.setattr(Weight, "load", counted)
    with potluck.shard(model.to("meta"), [[device, device]], weights=tmp_path) as program:
        assert_same(program(x), expected)
    assert len(most) >= 16
    assert max(most) == 1


def test_an_lstms_states_keep_their_shapes(device):
    torch.manual_seed(0)
    model, x = nn.LSTM(8, 8, 2, batch_first=True), torch.randn(3, 2, 8)
    for replicas in ([[device]], [[device], ["cpu"]]):
        with potluck.shard(model, replicas, batch_shares=[1] * len(replicas)) as program:
            assert_same(program(x), eager(model, x), 2e-3 if "cuda" in device else 1e-4)  # cuDNN uses TF32.


def test_auto_shares_follow_the_measured_speeds(device):
    program = potluck.shard(mlp(1024, 1), replicas=[[device, "cpu"]])
    held, rates = program.plan(torch.ones(4096, 1024)).weight_bytes, program._session.machine.measured
    assert (held[0] >= held[1]) == (rates[0].flops > rates[1].flops) or abs(held[0] - held[1]) < 0.4 * sum(
        held
    )


@pytest.mark.slow
def test_processes_exit_cleanly_with_programs_closed_collected_and_open(device):
    command = [
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        Path(__file__).with_name("exits.py"),
        device,
        "1",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit"])
def test_cuda_splits_replay_as_graphs_on_new_data(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = getattr(tiny_models, name)()
    with potluck.schedule(model, devices="cuda:0") as program:
        for home in ("cpu", "cuda:0", "cuda:0"):
            inputs = {key: tensor.roll(int(home != "cpu"), 0) for key, tensor in inputs_for(model).items()}
            found = program(**{key: tensor.to(home) for key, tensor in inputs.items()})[0]
            assert found.device == torch.device(home)
            assert_same(found.cpu(), eager(model, **inputs)[0])
        assert len(program._session.machine.backends[0].pool.graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("slow", range(3))
@pytest.mark.parametrize("divided", [False, True])
@pytest.mark.parametrize("cards", [1, 3])
def test_cuda_workers_copy_directly_and_overwrite_nothing_that_a_slow_one_has_yet_to_read(
    cards, divided, slow, monkeypatch
):
    model, inputs, devices = mlp(256, 6), torch.randn(12, 5, 256, device="cuda"), ["cuda:0"] * 3
    pins = {str(i): i % 3 for i in range(6)}
    downloads, download, found = [], CudaBackend.download, []
    monkeypatch.setattr(CudaBackend, "download", lambda *call: (downloads.append(1), download(*call))[1])
    with (
        potluck.shard(model, [devices])
        if divided
        else potluck.schedule(model, devices, placement=pins) as program
    ):
        for i, backend in enumerate(program._session.machine.backends[:3]):
            backend.id = f"cuda:{i % cards}"  # Workers that seem to be on other cards replay split by split.
        program.reserve(inputs[0])
        for x in inputs:
            with program._session.machine.backends[slow].stream:
                torch.cuda._sleep(5_000_000 if found else 500_000_000)  # The first call records graphs.
            found.append(program(x))
    assert_same(found, [eager(model, x.cpu()).cuda() for x in inputs])
    assert len(downloads) == len(inputs)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.gpu
def test_an_operation_that_cannot_be_in_a_cuda_graph_still_runs_and_says_so():
    x = torch.eye(4) + torch.rand(4, 4) / 10
    with potluck.schedule(torch.linalg.inv, devices="cuda:0") as program:
        program(x)
        with pytest.warns(UserWarning, match="cannot be a CUDA graph"):
            assert_same(program(x), torch.linalg.inv(x))
        assert_same(program(2 * x), torch.linalg.inv(2 * x))
    assert torch.randn(4, device="cuda").isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [1, 2])
def test_cuda_graphs_outlive_those_of_forgotten_shapes(workers):
    model, x = nn.Linear(16384, 256, dtype=torch.float16).cuda(), torch.randn(SHAPES + 4, 16384).cuda().half()
    with potluck.shard(model, [["cuda:0"] * workers]) as program:
        for rows in range(len(x), 1, -1):
            assert_same(program(x), eager(model, x), 2e-3)
            program(x[:rows])
            torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [1, 2])
def test_closing_gives_cuda_memory_back(workers):
    model, x = nn.Linear(8192, 8192), torch.ones(2, 8192)
    gc.collect()  # Or an earlier test's tensors could be freed in the middle of this one.
    before = torch.cuda.memory_allocated()
    with potluck.shard(model, [["cuda:0"] * workers]) as program:
        program(x)
        assert torch.cuda.memory_allocated() - before > model.weight.nbytes
    assert torch.cuda.memory_allocated() - before < workers * (40 << 20)  # cuBLAS keeps a workspace.


@pytest.mark.gpu
def test_cuda_vulkan_and_the_cpu_share_one_model_that_lives_on_cuda():
    model = mlp(256).cuda()
    x = torch.randn(8, 256, device="cuda")
    with potluck.shard(model, replicas=[["cuda:0", "vulkan:0", "cpu"], ["vulkan:0", "cuda:0"]]) as program:
        assert_same(program(x), eager(model, x))
    with potluck.schedule(
        model, devices="cuda:0,vulkan:0,cpu", placement={"0": 0, "1": 1, "2": 2}
    ) as program:
        assert_same(program(x), eager(model, x))


@pytest.mark.gpu
def test_no_two_workers_share_a_stream_and_closing_frees_it():
    for _ in range(2):
        programs = [potluck.schedule(torch.neg, devices=["cuda:0"] * 10) for _ in range(4)]
        assert len({b.stream for p in programs for b in p._session.machine.backends[:10]}) == 40
        for program in programs:
            program.close()


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [8, 1 << 20])
def test_an_uploads_source_may_change_while_the_gpu_is_busy(size, pinned):
    with potluck.schedule(torch.neg, devices="cuda:0") as program:
        backend = program._session.machine.backends[0]
        (target,) = allocate_tensors(backend, [source := torch.ones(size, pin_memory=pinned)])
        with backend.stream:
            torch.cuda._sleep(100_000_000)
        backend.upload(target.region, source)
        download([(target, source.zero_())])
    assert source.all()


@pytest.mark.gpu
def test_mambas_first_call_on_three_workers_is_right_beside_other_programs():
    torch.manual_seed(0)
    model = transformers.MambaModel(
        transformers.MambaConfig(vocab_size=64, hidden_size=32, num_hidden_layers=2)
    ).eval()
    ids = torch.randint(64, (2, 6))
    expected = eager(model, ids)[0]

    def first_call(_):
        with potluck.shard(copy.deepcopy(model), [["cuda:0"] * 3]) as program:
            return program(ids)[0]

    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(first_call, range(12)):
            assert_same(found, expected, 2e-3)


def test_a_reply_that_ends_at_its_first_token_leaves_a_queued_step_that_harms_no_later_one(device):
    model, greedy = llama(), {"do_sample": False, "max_new_tokens": 6, "pad_token_id": 0}
    first, second = torch.randint(3, 50, (2, 1, 70), generator=torch.Generator().manual_seed(0))
    whole = model.generate(second, **greedy, eos_token_id=None)
    with potluck.schedule(model, devices=device) as program:
        program.generate(first, **greedy, eos_token_id=None)  # From now on, a second step is queued at once.
        assert torch.equal(
            program.generate(second, **greedy, eos_token_id=whole[0, 70].item()), whole[:, :71]
        )
        assert torch.equal(program.generate(second, **greedy, eos_token_id=None), whole)
