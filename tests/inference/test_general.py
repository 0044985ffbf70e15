import copy
import functools
import threading

import pytest
import torch
import transformers
from backends.vulkan.conftest import driver  # noqa: F401
from inference.tiny_models import assert_same, llama, text
from torch import nn
from training import families

import potluck
from potluck.compiler import inference as compiler
from potluck.compiler.trace import captures
from potluck.inference.generation import stateful

pytestmark = pytest.mark.filterwarnings("ignore:generate takes the general path")


@functools.cache
def build(name):
    """Its weights are large, or every token would repeat the one before."""
    model = families.build(name)[0].eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim > 1 and "A_log" not in key:
                parameter.normal_(0, 0.3, generator=generator)
    model.generation_config.suppress_tokens = model.generation_config.begin_suppress_tokens = None
    return model


def prompts(name, batch=2, length=7):
    if "whisper" in name:
        return {"input_features": torch.randn(batch, 80, 64, generator=torch.Generator().manual_seed(0))}
    given = text(batch, length)
    return given | {"input_ids": given["input_ids"] % 60 + 3}


def assert_generates_alike(program, model, inputs, new=6, **options):
    options = {"do_sample": False, "min_new_tokens": new, "max_new_tokens": new, **inputs, **options}
    torch.manual_seed(0)
    expected = model.generate(**options)
    torch.manual_seed(0)
    found = program.generate(**options)
    if isinstance(expected, torch.Tensor):
        assert found.tolist() == expected.tolist()
    else:
        assert type(found) is type(expected)
        assert_same(
            *({k: v for k, v in x.items() if "Cache" not in type(v).__name__} for x in (found, expected))
        )
    return found


def counting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(a), function(*a, **k))[1])
    return calls


SCORES = {"return_dict_in_generate": True, "output_logits": True}
NAMES = ["CausalLM/bloom", "CausalLM/mpt", "CausalLM/gpt_neo", "CausalLM/mamba", "Seq2SeqLM/t5"]
NAMES += ["SpeechSeq2Seq/whisper"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_models_that_the_engine_does_not_take_give_their_own_tokens_and_scores(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # Or Whisper's convolutions would round.
    traces = counting(monkeypatch, captures, "capture")
    with potluck.schedule(build(name), device) as program:
        assert_generates_alike(program, build(name), prompts(name), new=12, **SCORES)
        assert len(traces) <= 4
        assert_generates_alike(program, build(name), prompts(name), num_beams=2)


@pytest.mark.slow
def test_the_general_path_runs_on_vulkan(driver):  # noqa: F811
    with potluck.schedule(model := build("CausalLM/bloom"), "vulkan:0") as program:
        assert_generates_alike(program, model, prompts("bloom"), new=4, **SCORES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        lambda model: potluck.schedule(model, "cpu,cpu", placement={"decoder.block.1": 1, "decoder": 0}),
        lambda model: potluck.shard(model, replicas=[["cpu", "cpu"], ["cpu"]]),
    ],
    ids=["layers apart", "shards and replicas"],
)
def test_caches_stay_right_on_several_devices(layout):
    with layout(model := build("Seq2SeqLM/t5")) as program:
        assert_generates_alike(program, model, prompts("t5", 3), **SCORES)
        assert_generates_alike(program, model, prompts("t5", 3), num_beams=2)


@pytest.fixture(scope="module")
def windowed():
    model = llama(kind="mistral", sliding_window=5)
    with potluck.schedule(model, "cpu") as program:
        yield program, model


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2, "return_dict_in_generate": True, "output_scores": True},
        {"num_beams": 2, "do_sample": True},
        {"return_dict_in_generate": True, "output_hidden_states": True},
    ],
    ids=["beams", "sampled beams", "hidden states"],
)
def test_transformers_other_ways_of_generating_work(windowed, options):
    assert_generates_alike(*windowed, text(), **options)


@pytest.mark.slow
def test_prompts_may_be_embeddings_and_a_smaller_model_may_assist():
    with potluck.schedule(model := llama(), "cpu") as program:
        embeddings = model.get_input_embeddings()(text()["input_ids"]).detach()
        assert_generates_alike(program, model, {"inputs_embeds": embeddings})
        assert_generates_alike(program, model, text(1), assistant_model=llama(layers=1))
        with potluck.schedule(llama(layers=1), "cpu") as assistant:
            found = program.generate(**text(1), max_new_tokens=6, assistant_model=assistant)
        assert found.tolist() == model.generate(**text(1), max_new_tokens=6).tolist()


@pytest.mark.slow
def test_the_engines_own_options_mean_the_same_on_the_general_path(windowed):
    program, _ = windowed
    plain = text() | {"max_new_tokens": 12, "min_new_tokens": 12}
    options = plain | {"logit_bias": {0: 3.0, 9: 4.0}, "presence_penalty": 0.7, "frequency_penalty": 0.9}
    found = program.generate(**options, return_dict_in_generate=True).sequences
    assert found.tolist() == program.generate(**options).tolist() != program.generate(**plain).tolist()
    state = torch.get_rng_state()
    first, again, other = (
        program.generate(**plain, do_sample=True, seed=seed, return_dict_in_generate=True).sequences.tolist()
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_steps_have_one_shape_and_the_cache_is_sent_only_when_it_grows(windowed, monkeypatch):
    shapes, sent, upload = counting(monkeypatch, compiler, "compile_graph"), [], stateful.upload
    monkeypatch.setattr(stateful, "upload", lambda pairs: upload(sent.append(1) or pair for pair in pairs))
    assert_generates_alike(*windowed, text(2, 120), new=20, **SCORES)
    assert len(shapes) <= 3  # The prompt, 128 slots, and 256.
    assert len(sent) == 2 * 4


@pytest.mark.slow
def test_a_cache_that_counts_in_python_is_not_traced_for_each_token(monkeypatch):
    model = copy.deepcopy(llama(kind="mistral", sliding_window=5))
    model._can_compile_fullgraph = False
    traces = counting(monkeypatch, captures, "capture")
    with potluck.schedule(model, "cpu") as program:
        assert_generates_alike(program, model, text(), new=12, **SCORES)
    assert len(traces) <= 3


@pytest.mark.slow
def test_a_returned_cache_continues(windowed):
    program, model = windowed
    first = program.generate(**text(), max_new_tokens=3, min_new_tokens=3, return_dict_in_generate=True)
    name, cache = next(item for item in first.items() if isinstance(item[1], transformers.Cache))
    mask = nn.functional.pad(text()["attention_mask"], (0, 3), value=1)
    found = program.generate(first.sequences, mask, max_new_tokens=3, min_new_tokens=3, **{name: cache})
    assert found.tolist() == model.generate(**text(), max_new_tokens=6, min_new_tokens=6).tolist()


class Branching(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scale = inner, nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        return self.inner(x) * (self.scale if x.sum() > 0 else -1)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_code_that_branches_on_values_runs_between_graphs_and_says_where(stored, tmp_path, monkeypatch):
    from safetensors.torch import save_model

    model = copy.deepcopy(llama())
    model.model.layers[1].mlp = Branching(model.model.layers[1].mlp)
    expected = model.generate(**text(), max_new_tokens=4)
    if stored:
        save_model(model, tmp_path / "model.safetensors")
        model.to("meta").tie_weights()
    real, linear = [], nn.Linear.forward
    monkeypatch.setattr(
        nn.Linear, "forward", lambda self, x: real.append(type(x) is torch.Tensor) or linear(self, x)
    )
    with (
        potluck.schedule(model, "cpu", weights=tmp_path if stored else None) as program,
        pytest.warns(UserWarning, match=r"x\.sum\(\) > 0.*model\.layers\.1\.mlp itself runs on the host"),
    ):
        assert program.generate(**text(), max_new_tokens=4).tolist() == expected.tolist()
    assert real
    assert not any(real)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = None

    def forward(self, x):
        self.total = x.sum(1, keepdim=True) + (0 if x.shape[1] > 1 else self.total)
        return x + self.total


@pytest.mark.slow
def test_a_module_may_keep_a_tensor_from_step_to_step():
    model = copy.deepcopy(build("CausalLM/bloom"))
    model.transformer.ln_f = Remembering()
    with potluck.schedule(copy.deepcopy(model), "cpu") as program:
        assert_generates_alike(program, model, prompts("bloom"), **SCORES)


@pytest.mark.slow
def test_it_says_so_once_and_other_threads_see_the_model_as_it_is():
    model, seen = copy.deepcopy(build("CausalLM/bloom")).train(), []

    def look():
        seen.append([(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()])

    def from_another_thread(*_):
        (thread := threading.Thread(target=look)).start()
        thread.join()

    model.lm_head.register_forward_hook(from_another_thread)
    look()
    with potluck.schedule(model, "cpu") as program, pytest.warns(UserWarning, match="general path") as said:
        for _ in range(2):
            program.generate(**prompts("bloom"), max_new_tokens=2, num_beams=2)
    assert len([each for each in said if "general path" in str(each.message)]) == 1
    assert len(seen) > 1
    assert all(each == seen[0] for each in seen)


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        (prompts("t5", 3), ValueError, "max_batch is 2"),
        (prompts("t5", 1) | {"max_new_tokens": 20}, ValueError, "max_length of 16"),
        ({"input_ids": torch.tensor([[9999]])}, ValueError, "own tokenizer"),
        ({"input_ids": torch.zeros(1, 0, dtype=torch.long)}, ValueError, "not empty"),
        ({"input_ids": "hello"}, TypeError, "token ids"),
        (prompts("t5") | {"temprature": 2}, ValueError, "temprature"),
    ],
)
def test_wrong_inputs_get_clear_errors_and_end_the_stream(inputs, error, words):
    streamer = transformers.TextIteratorStreamer(transformers.ByT5Tokenizer(), timeout=5)
    program = potluck.schedule(build("Seq2SeqLM/t5"), "cpu", max_batch=2, max_length=16)
    with program, pytest.raises(error, match=words):
        program.generate(**inputs, streamer=streamer)
    list(streamer)


@pytest.mark.slow
def test_a_capture_leaves_no_hook_that_would_collect_hidden_states_twice():
    model = llama.__wrapped__()
    with potluck.schedule(model, devices="cpu") as program:
        counts = [
            len(f(**text(n), output_hidden_states=True).hidden_states)
            for f in (program, model)
            for n in (2, 1)
        ]
    assert counts == [3] * 4


def test_a_plan_of_generation_says_that_the_general_path_has_none():
    with (
        potluck.schedule(build("Seq2SeqLM/t5"), "cpu") as program,
        pytest.raises(potluck.Error, match=r"general path.*an encoder"),
    ):
        program.plan_generation(1, 8)


@pytest.mark.slow
def test_a_window_that_only_the_cache_has_is_kept():
    with potluck.schedule(model := llama(sliding_window=3), "cpu") as program:
        assert_generates_alike(program, model, text(), **SCORES)
