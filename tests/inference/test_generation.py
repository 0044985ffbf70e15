import pytest
import torch
import transformers
from inference.tiny_models import gpt2, llama, mlp, text, weight_bytes

import potluck
from potluck.compiler import generation as compiler

LAYOUTS = {
    "one device": lambda model: potluck.schedule(model, devices="cpu"),
    "layers apart": lambda model: potluck.schedule(
        model, devices="cpu,cpu", memory=weight_bytes(model) + 700_000
    ),
    "shards and replicas": lambda model: potluck.shard(model, replicas=[["cpu"] * 4, ["cpu", "cpu"]]),
}


def assert_same_tokens(program, model, prompts, **options):
    torch.manual_seed(0)
    expected = model.generate(**prompts, pad_token_id=0, **options)
    torch.manual_seed(0)
    assert program.generate(**prompts, pad_token_id=0, **options).tolist() == expected.tolist()
    return expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("build", [gpt2, llama])
def test_greedy_tokens_are_the_models_for_padded_prompts_of_any_length(build, layout, monkeypatch):
    captures, capture = [], compiler.capture
    monkeypatch.setattr(compiler, "capture", lambda *call: (captures.append(1), capture(*call))[1])
    with LAYOUTS[layout](build()) as program:
        for length in (5, 1, 32, 70, *[260] * (layout == "one device")):
            assert_same_tokens(program, build(), text(3, length), max_new_tokens=6)
    assert len(captures) == 1


@pytest.fixture(scope="module")
def program():
    with potluck.schedule(llama(), devices="cpu") as program:
        yield program


def test_rows_that_end_are_padded_and_generation_stops_with_the_last(program):
    new = llama().generate(**text(), max_new_tokens=6)[:, 7:]
    ends = [new[0, 1].item(), new[1, 3].item()]
    tokens = assert_same_tokens(program, llama(), text(), max_new_tokens=20, eos_token_id=ends)
    assert tokens.shape[1] <= 7 + 4
    assert 0 in tokens[:, -1]


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"logits_processor": transformers.LogitsProcessorList([lambda ids, scores: -scores])},
    ],
    ids=["penalties", "own processor"],
)
def test_transformers_logits_processors_apply(program, options):
    assert_same_tokens(program, llama(), text(), max_new_tokens=10, **options)


class Recorder(transformers.generation.BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def test_a_streamer_sees_what_it_would_from_the_model(program):
    ours, theirs = Recorder(), Recorder()
    program.generate(**text(), max_new_tokens=4, streamer=ours)
    llama().generate(**text(), max_new_tokens=4, streamer=theirs)
    assert ours.seen == theirs.seen


@pytest.mark.parametrize(
    "build",
    [
        lambda: llama(4, 2, kind="mistral", sliding_window=4),
        lambda: llama(4, 2, kind="qwen3", use_sliding_window=True, sliding_window=4, max_window_layers=1),
        lambda: llama(4, 2, attn_implementation="eager"),
        lambda: llama(4, 4, kind="gpt_neox"),
    ],
    ids=["sliding window", "mixed windows and head norms", "eager attention", "interleaved projection"],
)
def test_other_decoders_generate_the_same_tokens_when_divided(build):
    with potluck.shard(build(), replicas=[["cpu", "cpu"]]) as program:
        assert_same_tokens(program, build(), text(), max_new_tokens=8)


def test_the_cache_is_divided_with_the_heads_and_counts_against_the_limit():
    def caches(replica, **options):
        program = potluck.shard(llama(), replicas=[replica], max_length=480, **options)
        return program.plan_generation(1, 480).cache_bytes

    whole = 2 * 2 * 3 * 8 * (512 + 64) * 4  # Padding has a page of its own.
    assert caches(["cpu"]) == [whole]
    assert caches(["cpu"] * 3) == [whole // 3] * 3
    with pytest.raises(potluck.Error, match="is missing"):
        caches(["cpu"], memory=weight_bytes(llama()) + whole // 2)


def test_generation_follows_pins_and_shares_its_weights_with_plain_calls():
    with potluck.schedule(llama(), devices="cpu,cpu", placement={"model.layers.1": 1}) as program:
        held = program.reserve(**text()).weight_bytes
        assert_same_tokens(program, llama(), text(), max_new_tokens=4)
        plan = program.plan_generation(2, 16)
    assert plan.weight_bytes == held
    assert plan.cache_bytes[0] == plan.cache_bytes[1] > 0


@pytest.mark.parametrize(
    ("prompts", "options", "error", "words"),
    [
        (text(1, 600), {}, ValueError, "600 tokens .* context of 512"),
        (text(1, 510), {}, ValueError, "510 tokens and 4 new .* context of 512"),
        (text(1, 100), {}, ValueError, "max_length of 64"),
        (text(3), {}, ValueError, "max_batch is 2"),
        ({**text(), "attention_mask": text()["attention_mask"].flip(1)}, {}, ValueError, "Pad on the left"),
        ({"input_ids": torch.tensor([[9999]])}, {}, ValueError, "own tokenizer"),
        ({"input_ids": torch.zeros(1, 0, dtype=torch.long)}, {}, ValueError, "not empty"),
        ({"input_ids": "hello"}, {}, TypeError, "token ids"),
        (text(), {"temprature": 2}, TypeError, "temprature"),
    ],
)
def test_wrong_prompts_and_options_get_clear_errors(prompts, options, error, words):
    with pytest.raises(error, match=words):
        program = potluck.schedule(llama(), devices="cpu", max_batch=2, max_length=64)
        program.generate(**prompts, max_new_tokens=4, **options)


def test_only_language_models_generate():
    with pytest.raises(TypeError, match="causal language model"):
        potluck.schedule(mlp(), devices="cpu").generate(**text())


def test_with_max_length_a_plan_counts_the_caches_and_reserve_allocates_them(monkeypatch):
    plain = potluck.schedule(llama(), devices="cpu").plan(**text())
    with potluck.schedule(llama(), devices="cpu", max_batch=2, max_length=480) as program:
        plan = program.reserve(**text())
        assert plan == program.plan(**text())
        assert (
            plan.cache_bytes == program.plan_generation(2).cache_bytes == [2 * 2 * 3 * 8 * (2 * 512 + 64) * 4]
        )
        assert plan.peak_bytes[0] >= plain.peak_bytes[0] + plan.cache_bytes[0]
        monkeypatch.setattr(compiler, "compile_graph", None)
        assert_same_tokens(program, llama(), text(), max_new_tokens=4)


def test_a_program_refuses_to_run_inside_its_own_generate(program):
    processors = transformers.LogitsProcessorList([lambda ids, scores: program(ids).logits[:, -1]])
    with pytest.raises(potluck.Error, match="inside its own generate"):
        program.generate(**text(), max_new_tokens=2, logits_processor=processors)
    assert_same_tokens(program, llama(), text(), max_new_tokens=2)
