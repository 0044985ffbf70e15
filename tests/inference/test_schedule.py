import collections
import dataclasses
import gc
import inspect
import itertools
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from inference import tiny_models
from inference.tiny_models import assert_same, eager, inputs_for, mlp, weight_bytes
from torch import nn

import potluck
from potluck.backends.torch.cpu import CpuBackend
from potluck.devices.vulkan import adapters
from potluck.runtime.session import SHAPES

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    label: str


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit"])
def test_a_model_that_fits_on_neither_device_runs_on_both_within_their_limits(name):
    model = getattr(tiny_models, name)()
    inputs, limit = inputs_for(model), int(0.75 * weight_bytes(model))
    with potluck.schedule(model, devices="cpu,cpu", memory=limit) as program:
        plan = program.plan(**inputs)
        assert_same(program(**inputs), eager(model, **inputs))
    assert all(
        0 < weights < peak <= limit for weights, peak in zip(plan.weight_bytes, plan.peak_bytes, strict=True)
    )
    assert sum(plan.weight_bytes) < 1.02 * weight_bytes(model)
    assert len(plan.splits) <= 5


def test_nested_inputs_and_outputs_come_back_as_the_model_returns_them():
    def model(pair, *, options, scale=1.0):
        total = (pair.left + pair.right) * scale + options["shift"][0]
        return {"result": Result(total, options["label"]), "rest": (Pair(total, None), [3, pair.left])}

    pair, options = Pair(torch.randn(3), torch.randn(3)), {"shift": [torch.randn(3)], "label": "a"}
    with potluck.schedule(model, devices="cpu") as program:
        for scale in (2.0, 3):
            found, expected = (
                program(pair, options=options, scale=scale),
                model(pair, options=options, scale=scale),
            )
            assert_same(found["rest"], expected["rest"])
            assert found["result"].label == "a"
            assert_same(found["result"].total, expected["result"].total)


def test_what_a_tokenizer_returns_goes_in_and_comes_out():
    def model(batch):
        return transformers.BatchEncoding({"ids": batch.input_ids + 1})

    found = potluck.schedule(model, devices="cpu")(transformers.BatchEncoding({"input_ids": torch.arange(2)}))
    assert found.ids.tolist() == [1, 2]


def test_outputs_share_memory_with_no_input_weight_or_other_output():
    layer, x = nn.Linear(4, 4), torch.ones(4, 4)

    def model(x):
        y = layer(x)
        return x.clone(), layer.weight.clone(), y, y.clone(), y.T.clone(), x[0].clone()

    with potluck.schedule(model, devices="cpu") as program:
        outputs = program(x)
    assert len({t.untyped_storage().data_ptr() for t in (*outputs, x, layer.weight)}) == 8


def test_the_model_runs_in_eval_mode_and_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.ReLU(inplace=True))
    x, weight = torch.randn(5, 4), model[0].weight
    with potluck.schedule(model, devices="cpu", dtype=torch.float64) as program:
        found = program(x)
    assert all(module.training for module in model.modules())
    assert model[0].weight is weight
    assert weight.dtype == torch.float32
    assert_same(found, eager(model.double().eval(), x.double()), 1e-12)


def test_changes_to_inputs_and_buffers_happen_as_in_the_model():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            x[1:].mul_(2)
            return x + self.calls

    model, x = Counter(), torch.ones(3)
    with potluck.schedule(model, devices="cpu") as program:
        assert [program(x).tolist() for _ in range(2)] == [[2, 3, 3], [3, 6, 6]]
    assert (model.calls.item(), x.tolist()) == (2, [1, 4, 4])


def test_weights_that_change_in_place_are_uploaded_again():
    model, x = mlp(), torch.randn(2, 64)
    with potluck.schedule(model, devices="cpu", dtype=torch.float64) as program:
        program(x)
        model.load_state_dict({name: tensor * 2 for name, tensor in model.state_dict().items()})
        assert_same(program(x).float(), eager(model, x))


@pytest.fixture
def uploads(monkeypatch):
    """The shapes of what is uploaded to CPU workers."""
    shapes, upload = [], CpuBackend.upload
    monkeypatch.setattr(CpuBackend, "upload", lambda *call: (shapes.append(call[2].shape), upload(*call))[1])
    return shapes


def test_new_shapes_reuse_the_weights_and_old_ones_are_forgotten(uploads):
    model = mlp(depth=2)
    with potluck.schedule(model, devices="cpu,cpu", memory=int(0.95 * weight_bytes(model))) as program:
        for rows in [*range(1, SHAPES + 3), 1]:
            x = torch.randn(rows, 64)
            assert_same(program(x), eager(model, x))
        assert len(program._session._remembered) == SHAPES
        assert len(program._session._bound) <= SHAPES
    assert uploads.count((64, 64)) == 2


def test_weights_move_if_a_larger_shape_leaves_no_room_for_them():
    model = mlp()
    limit = weight_bytes(model) + 4000
    with potluck.schedule(model, devices="cpu,cpu", memory=limit) as program:
        for rows, devices in ((1, 1), (30, 2), (1, 1)):
            x = torch.randn(rows, 64)
            assert_same(program(x), eager(model, x))
            assert sum(map(bool, program.plan(x).weight_bytes)) == devices
            for holdings in program._session.memories:
                assert (
                    sum(held.region.nbytes for held in holdings.tensors.values()) + sum(holdings.arena_sizes)
                    <= limit
                )


def test_a_model_that_cannot_fit_is_told_how_much_is_missing_before_any_upload(uploads):
    model, x = mlp(), torch.randn(1, 64)
    peak = potluck.schedule(model, devices="cpu").plan(x).peak_bytes[0]
    program = potluck.schedule(model, devices="cpu", memory=peak - 2048)
    for call in (program.plan, program.reserve, program):
        with pytest.raises(potluck.Error, match=r"2\.0 KiB is missing"):
            call(x)
    assert not uploads


def test_a_meta_model_can_be_planned_but_not_run():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(1 << 15, 1 << 15, bias=False))
    program = potluck.schedule(model, devices="cpu", memory="1TiB")
    assert program.plan(torch.empty(1, 1 << 15, device="meta")).weight_bytes == [4 << 30]
    with pytest.raises(potluck.Error, match=r"0\.weight is on the meta device.*weights="):
        program(torch.zeros(1, 1 << 15))


def test_pins_hold_and_the_innermost_decides():
    model, x = mlp(), torch.randn(3, 64)
    with potluck.schedule(model, devices="cpu,cpu", placement={"": 0, "1": 1, "2.0": 1, "2": 0}) as program:
        plan = program.plan(x)
        assert_same(program(x), eager(model, x))
    assert [(split.device, len(split.ops)) for split in plan.splits] == [(0, 2), (1, 3), (0, 3)]
    assert [(copy.source, copy.target, copy.bytes) for copy in plan.copies] == [(0, 1, 768), (1, 0, 768)]
    assert plan.weight_bytes == [weight_bytes(model) // 2] * 2


def test_the_cut_between_devices_falls_where_few_bytes_cross():
    sizes = [64, 512, 4, 512, 64]
    model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(sizes)))
    plan = potluck.schedule(model, devices="cpu,cpu", memory=weight_bytes(model) * 3 // 4).plan(
        torch.ones(2, 64)
    )
    assert [copy.bytes for copy in plan.copies] == [2 * 4 * 4]


class Branches(nn.Module):
    def __init__(self, left, right):
        super().__init__()
        self.left, self.right = left, right

    def forward(self, x):
        return self.left(x) + self.right(x)


MEETING = threading.Barrier(2)
THREADS = []


@torch.library.custom_op("potluck_tests::visit", mutates_args=())
def visit(x: torch.Tensor, action: str) -> torch.Tensor:
    THREADS.append(threading.get_ident())
    if action.startswith("meet"):
        MEETING.wait(timeout=60)
    if action == "fail" and x.sum() < 0:
        raise ArithmeticError("negative")
    return x + 1


visit.register_fake(lambda x, action: torch.empty_like(x))


class Visit(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        return visit(x, self.action)


def two_branches(left, right, **options):
    model = Branches(Visit(left), Visit(right))
    return potluck.schedule(model, devices="cpu,cpu", placement={"left": 0, "right": 1}, **options)


def test_independent_splits_run_at_the_same_time_unless_told_not_to():
    cores = torch.get_num_threads()
    with two_branches("meet left", "meet right") as program:  # Each waits for the other.
        assert program(torch.ones(1)).item() == 4
    assert torch.get_num_threads() == cores
    THREADS.clear()
    with two_branches("left", "right", parallel=False) as program:
        assert program(torch.ones(1)).item() == 4
    assert [threading.get_ident()] * 2 == THREADS


@pytest.mark.parametrize("actions", [("fail", "pass"), ("pass", "fail")])
def test_a_failure_on_one_device_reaches_the_caller_and_the_program_goes_on(actions):
    with two_branches(*actions) as program:
        with pytest.raises(ArithmeticError, match="negative"):
            program(-torch.ones(1))
        assert program(torch.ones(1)).item() == 4


def test_calls_from_several_threads_get_their_own_results():
    model = Branches(mlp(depth=1), mlp(depth=2))
    inputs = [torch.randn(1 + i % 3, 64) for i in range(60)]
    expected = [eager(model, x) for x in inputs]
    program = potluck.schedule(model, devices="cpu,cpu", placement={"left": 0, "right": 1})
    with program, ThreadPoolExecutor(6) as pool:
        assert_same(list(pool.map(program, inputs)), expected)


def test_the_callers_grad_modes_do_not_leak_into_later_calls():
    model, x = mlp(), torch.randn(2, 64, requires_grad=True)
    with potluck.schedule(model, devices="cpu") as program:
        with torch.inference_mode():
            first = program(x)
        assert_same(program(x).add_(0), first)
    assert torch.is_grad_enabled()


@pytest.mark.slow
def test_closing_and_garbage_collection_release_threads_and_memory():
    before = set(threading.enumerate())
    program = two_branches("left", "right")
    program(torch.ones(1))
    assert len(set(threading.enumerate()) - before) == 2
    program.close()
    program.close()
    assert set(threading.enumerate()) <= before
    with pytest.raises(potluck.Error, match="closed"):
        program(torch.ones(1))
    program = two_branches("left", "right")
    program(torch.ones(1))
    backend = weakref.ref(program._session.machine.backends[0])
    del program
    gc.collect()
    assert set(threading.enumerate()) <= before
    assert backend() is None


def branches_on_values(x):
    return x if x.sum() > 0 else -x


def selects_by_values(x):
    return x[x > 0].sum()


def reads_a_value(x):
    return x * x.max().item()


def leaves_torch(x):
    return torch.from_numpy(x.numpy())


@pytest.mark.parametrize("model", [branches_on_values, selects_by_values, reads_a_value, leaves_torch])
def test_what_cannot_be_captured_names_the_line_and_runs_under_torch_compile(model, capfd):
    x, line = torch.randn(5), inspect.getsourcelines(model)[1] + 1
    with pytest.raises(
        potluck.Error, match=rf'test_schedule.py", line {line}.*torch.compile.*backend="potluck"'
    ):
        potluck.schedule(model, devices="cpu")(x)
    assert capfd.readouterr().err == ""
    assert_same(torch.compile(model, backend="potluck", options={"devices": "cpu"})(x), model(x))


def test_a_capture_error_names_a_line_typed_at_the_prompt_and_suspects_wrong_inputs():
    model = eval(compile("lambda x: x @ x", "<stdin>", "eval"))
    with pytest.raises(potluck.Error, match=r'"<stdin>", line 1.*the model itself takes these inputs'):
        potluck.schedule(model, devices="cpu")(torch.ones(2, 3))


class Broken(nn.Module):
    """Two graphs, with a break between them."""

    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(depth=2), nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))

    def forward(self, x):
        x = self.first(x)
        if x.sum() > -1e9:
            x = self.second(x) + len(x)
        return x


def test_torch_compile_uploads_weights_once_and_holds_one_limit_for_all_graphs(uploads):
    torch.compiler.reset()
    model = Broken()
    limit = weight_bytes(model) * 3 // 4
    compiled = torch.compile(model, backend="potluck", options={"devices": "cpu,cpu", "memory": limit})
    for rows in (2, 3, 4, 2):
        x = torch.randn(rows, 64)
        assert_same(compiled(x), eager(model, x))
    assert uploads.count((64, 64)) == 4
    with pytest.raises(potluck.Error, match="is missing"):
        torch.compile(model, backend="potluck", options={"devices": "cpu", "memory": limit})(x)


def test_torch_compile_keeps_the_weights_of_two_models_apart():
    torch.compiler.reset()
    x = torch.randn(2, 64)
    for model in (Broken(), Broken()):
        nn.init.normal_(model.second[0].weight)
        assert_same(torch.compile(model, backend="potluck")(x), eager(model, x))


def test_a_plan_prints_as_a_table():
    plan = potluck.schedule(mlp(), devices="cpu,cpu", memory="48KiB").plan(torch.ones(1, 64))
    lines = str(plan).splitlines()
    assert lines[0].split() == [
        "#",
        "device",
        "splits",
        "operations",
        "weights",
        "caches",
        "peak",
        "memory",
        "limit",
    ]
    assert all("32.5 KiB" in line and "[##############......]  48.0 KiB" in line for line in lines[1:3])
    assert lines[3] == "copies: 1, 256 B a call"
    assert lines[4].startswith("estimated time:")
    assert lines[5].startswith("best single device: cpu")
    assert plan.seconds > plan.best_single[1] > 0


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"memory": ["1GiB"]}, ValueError, "1 entries for 2 devices"),
        ({"memory": "lots"}, ValueError, "not a size"),
        ({"memory": -1}, ValueError, "not a size"),
        ({"placement": {"0.O": 1}}, ValueError, "Did you mean '0"),
        ({"placement": {"0": 2}}, ValueError, "from 0 to 1"),
        ({"placement": ["0"]}, TypeError, "must be a dict"),
        ({"parallel": "no"}, TypeError, "True or False"),
        ({"dtype": torch.int8}, ValueError, "float16"),
        ({"max_length": 0}, ValueError, "1 or more"),
        ({"weights": "nowhere.safetensors"}, potluck.Error, "cannot be read"),
    ],
)
def test_wrong_options_are_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        potluck.schedule(mlp(), devices="cpu,cpu", **options)


def test_wrong_arguments_are_type_errors():
    program = potluck.schedule(mlp(), devices="cpu")
    with pytest.raises(TypeError, match="missing 1 required"):
        program()
    with pytest.raises(TypeError, match="object cannot go into"):
        program(object())
    with pytest.raises(TypeError, match="sparse"):
        program(torch.eye(64).to_sparse())
    with pytest.raises(TypeError, match=r"program\.generate"):
        potluck.schedule(tiny_models.gpt2(), devices="cpu")(**tiny_models.text(), use_cache=True)


@pytest.mark.parametrize(
    ("devices", "memory"), [("cpu,cpu,cpu", None), ("cpu,cpu", ["1G", None]), ("vulkan:0,cpu", None)]
)
def test_workers_on_the_hosts_memory_are_promised_it_once(devices, memory):
    if "vulkan" in devices and adapters.adapter(0).type not in ("integrated", "software"):
        pytest.skip("this card has its own memory")
    with potluck.schedule(nn.Linear(2, 2), devices, memory=memory, placement={"": 0}) as program:
        limits = program.plan(torch.ones(1, 2)).limit_bytes
    assert min(limits) > 0 and sum(limits) <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_a_plan_that_does_not_fit_still_has_its_table():
    program = potluck.schedule(nn.Linear(64, 64, bias=False), "cpu", memory="1K")
    with program, pytest.raises(potluck.Error, match="is missing") as caught:
        program.plan(torch.ones(1, 64))
    assert caught.value.plan.weight_bytes == [16384] and "16.0 KiB" in caught.value.__notes__[0]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("causal", [True, False])
def test_torchs_transformer_runs_with_masks(causal):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    x, mask = torch.randn(2, 5, 8), nn.Transformer.generate_square_subsequent_mask(5)
    masks = dict.fromkeys(("src_mask", "tgt_mask"), mask if causal else mask.T.clone())
    with potluck.schedule(model, "cpu") as program:
        torch.testing.assert_close(program(x, x, **masks), model(x, x, **masks))
