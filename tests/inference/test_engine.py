"""What the engine promises beyond transformers' tokens: it reads nothing twice, and requests do not meet."""

import copy
import random

import peft
import pytest
import torch
import transformers
from inference.tiny_models import VOCABULARY, llama, text, weight_bytes

import potluck
from potluck.inference.generation.requests import Request
from potluck.inference.generation.sampling import Sampling

SAMPLED = {"do_sample": True, "temperature": 1.5, "top_k": 40, "top_p": 0.95, "eos_token_id": None}


@pytest.fixture(scope="module")
def program():
    with potluck.schedule(llama(), devices="cpu") as program:
        yield program


def prompt(length, seed=0):
    return torch.randint(3, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def greedy(model, tokens, count, change=lambda tokens, scores: scores):
    """By whole forward passes, with no cache."""
    for _ in range(count):
        scores = change(tokens, model(tokens, use_cache=False).logits[:, -1])
        tokens = torch.cat([tokens, scores.argmax(-1, keepdim=True)], 1)
    return tokens


def reading(program, *arguments, **options):
    """The result of `generate`, and how many tokens the engine read for it."""
    engine = program._generator.engine
    before = engine.tokens_read
    return program.generate(*arguments, **{"eos_token_id": None, **options}), engine.tokens_read - before


@pytest.mark.parametrize("replica", [["cpu"], ["cpu", "cpu"]], ids=["whole", "shards"])
def test_a_chat_reads_each_turn_once_although_the_cache_grows(replica):
    with potluck.shard(llama(), replicas=[replica]) as program:
        chat, known = prompt(0), 0
        for turn, length in enumerate((50, 90, 130)):
            chat = torch.cat([chat, prompt(length, turn)], 1)
            expected = greedy(llama(), chat, 3)
            chat, read = reading(program, chat, max_new_tokens=3)
            assert torch.equal(chat, expected)
            assert read == chat.shape[1] - 1 - known
            known += read
        assert program._generator.engine.steps.pages == [9]


def test_changed_weights_are_not_answered_from_the_cache():
    model, tokens = copy.deepcopy(llama()), prompt(70)
    with potluck.schedule(model, devices="cpu") as program:
        first, _ = reading(program, tokens, max_new_tokens=4)
        with torch.no_grad():
            model.model.layers[0].self_attn.v_proj.weight.mul_(-3)
        second, read = reading(program, tokens, max_new_tokens=4)
    assert torch.equal(second, greedy(model, tokens, 4))
    assert (read, torch.equal(first, second)) == (73, False)


def test_a_prompts_several_answers_share_its_pages(program):
    tokens, read = reading(
        program, prompt(130, 5), max_new_tokens=3, num_return_sequences=4, seed=0, **SAMPLED
    )
    assert read == 128 + 4 * (2 + 2)
    assert len({tuple(row) for row in tokens.tolist()}) == 4


def test_a_row_that_has_ended_is_read_no_further(program):
    prompts = torch.cat([prompt(9, 6), prompt(9, 7)])
    new = greedy(llama(), prompts, 12)[:, 9:].tolist()
    assert new[0][0] not in new[1]
    _, read = reading(program, prompts, max_new_tokens=12, eos_token_id=new[0][0], pad_token_id=0)
    assert read == 2 * 9 + 11


def test_a_prompt_goes_in_by_smaller_chunks_where_memory_is_short():
    tokens = prompt(500)
    with potluck.schedule(llama(), devices="cpu") as roomy:
        plan = roomy.plan_generation(1, 504)
    limit = weight_bytes(llama()) + plan.cache_bytes[0] + 300_000
    assert plan.peak_bytes[0] > limit
    with potluck.schedule(llama(), devices="cpu", memory=limit) as program:
        assert torch.equal(reading(program, tokens, max_new_tokens=4)[0], greedy(llama(), tokens, 4))
        assert program.plan_generation(1, 504).peak_bytes[0] <= limit


@pytest.mark.slow
def test_the_cache_gives_up_spare_pages_for_a_prompt_and_a_refusal_spoils_no_later_call():
    tokens = prompt(130)
    with potluck.schedule(llama(), devices="cpu") as roomy:
        steps = roomy._generator.engine._sized([4], [1])
        limit = steps.compiled(steps.decoding).describe(roomy._session.machine).peak_bytes[0] + 1000
    with potluck.schedule(llama(), devices="cpu", memory=limit) as program:
        with pytest.raises(potluck.Error, match="does not fit"):
            program.generate(prompt(250), max_new_tokens=2)
        assert program._generator.engine.steps.pages == [5]
        assert torch.equal(reading(program, tokens, max_new_tokens=2)[0], greedy(llama(), tokens, 2))


def test_a_seed_gives_a_prompt_the_same_text_in_any_company(program):
    prompts, options = text(3, 9), {"max_new_tokens": 12, **SAMPLED}
    together = program.generate(**prompts, seed=1, **options)
    assert torch.equal(program.generate(prompts["input_ids"][2:, 2:], seed=1, **options), together[2:, 2:])
    assert not torch.equal(program.generate(**prompts, seed=2, **options), together)
    on_the_host = transformers.LogitsProcessorList([lambda _, scores: scores])
    assert torch.equal(program.generate(**prompts, seed=1, logits_processor=on_the_host, **options), together)
    texts = [
        (torch.manual_seed(seed), program.generate(**prompts, **options).tolist())[1] for seed in (0, 0, 1)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_sampled_tokens_follow_transformers_processors(program):
    scipy_stats = pytest.importorskip("scipy.stats")
    options = {"do_sample": True, "temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.05}
    tokens = prompt(6)
    options |= {"max_new_tokens": 1, "repetition_penalty": 0.5, "sequence_bias": [[[7], 2.0]]}
    theirs = llama().generate(tokens, output_scores=True, return_dict_in_generate=True, **options)
    chances = theirs.scores[0][0].double().softmax(0)
    drawn = program.generate(tokens, num_return_sequences=1000, seed=0, **options)[:, -1]
    counts = drawn.bincount(minlength=VOCABULARY)
    assert not counts[chances == 0].any()
    assert scipy_stats.chisquare(counts[chances > 0], 1000 * chances[chances > 0]).pvalue > 0.01
    assert scipy_stats.chisquare(counts[chances > 0]).pvalue < 0.01


def test_penalties_and_bias_are_those_of_a_plain_loop(program):
    tokens, bias = prompt(5), {11: 1.5, 12: 1.0, 13: -float("inf")}

    def change(so_far, scores):
        scores[0, list(bias)] += torch.tensor(list(bias.values()))
        scores = transformers.RepetitionPenaltyLogitsProcessor(0.8)(so_far, scores)
        counts = so_far[0, 5:].bincount(minlength=VOCABULARY)
        return scores - 0.3 * counts - 0.2 * (counts > 0)

    options = {
        "repetition_penalty": 0.8,
        "frequency_penalty": 0.3,
        "presence_penalty": 0.2,
        "logit_bias": bias,
    }
    expected = greedy(llama(), tokens, 30, change)
    assert torch.equal(reading(program, tokens, max_new_tokens=30, **options)[0], expected)
    assert expected[0, 5:].bincount().max() > 2


def test_no_end_comes_before_min_new_tokens_and_no_suppressed_token_at_all(program):
    tokens = prompt(5)
    first, second = greedy(llama(), tokens, 40)[0, 5:].unique().tolist()[:2]
    options = {
        "max_new_tokens": 9,
        "min_new_tokens": 4,
        "eos_token_id": 9,
        "suppress_tokens": [first, second],
    }
    options |= {"sequence_bias": [[[9], 50.0]]}
    found = program.generate(tokens, **options)
    assert (found.tolist(), found.shape[1]) == (llama().generate(tokens, **options).tolist(), 10)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"logit_bias": [1]}, TypeError, "dict from token ids"),
        ({"logit_bias": {VOCABULARY: 1}}, ValueError, "key 211"),
        ({"logit_bias": {1: float("nan")}}, ValueError, "nan for token 1"),
        ({"presence_penalty": "1"}, ValueError, "presence_penalty must be a number"),
    ],
)
def test_wrong_sampling_options_get_clear_errors(program, options, error, words):
    with pytest.raises(error, match=words):
        program.generate(prompt(3), max_new_tokens=2, **options)


def test_a_request_that_overflows_is_an_error_and_spoils_no_later_one():
    model = copy.deepcopy(llama())
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.model.embed_tokens.weight.data[1] = torch.inf
    tokens = prompt(70)
    with potluck.schedule(model, devices="cpu") as program:
        with pytest.raises(potluck.Error, match=r"prompt 0's next token hold NaN.*bfloat16"):
            program.generate(torch.cat([tokens, torch.ones(1, 9).long()], 1), max_new_tokens=3)
        for length in (70, 3):
            found, _ = reading(program, tokens[:, :length], max_new_tokens=3)
            assert torch.equal(found, greedy(model, tokens[:, :length], 3))


def test_a_long_rope_follows_each_requests_own_length():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = llama.__wrapped__(
        kind="phi3", pad_token_id=0, rope_parameters=rope, original_max_position_embeddings=16
    )
    ids, lengths = prompt(20).repeat(3, 1), (3, 13, 20)
    mask = (torch.arange(20) >= 20 - torch.tensor(lengths)[:, None]).long()
    with potluck.schedule(model, "cpu") as program:
        found, _ = reading(program, ids, mask, max_new_tokens=8)
    for row, length in zip(found, lengths, strict=True):
        assert torch.equal(row[None, 20 - length :], greedy(model, ids[:1, -length:], 8))


def test_a_peft_model_generates_with_its_adapter():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(llama()), config).eval()
    with potluck.schedule(model, "cpu") as program:
        found, read = reading(program, prompt(5), max_new_tokens=6)
    assert (found.tolist(), read) == (greedy(model, prompt(5), 6).tolist(), 10)
    assert not torch.equal(found, greedy(llama(), prompt(5), 6))


def test_the_mask_is_the_one_that_the_model_makes_whatever_its_configuration_says():
    model = llama.__wrapped__(sliding_window=3)  # Llama has no window.
    with potluck.schedule(model, "cpu") as program:
        assert torch.equal(reading(program, prompt(9), max_new_tokens=8)[0], greedy(model, prompt(9), 8))


def test_a_constant_near_a_traced_size_stays_as_it_is():
    class Head(torch.nn.Linear):
        def forward(self, x):
            return (super().forward(x) * 30).clamp(max=37) + (super().forward(x) * 400).clamp(max=475)

    model = copy.deepcopy(llama())
    model.lm_head = Head(72, VOCABULARY)
    with potluck.schedule(model, "cpu") as program:
        assert torch.equal(reading(program, prompt(3), max_new_tokens=8)[0], greedy(model, prompt(3), 8))


def test_a_model_whose_tokens_meet_outside_attention_is_not_for_the_engine():
    model = copy.deepcopy(llama())
    shift = torch.nn.functional.pad
    model.model.norm.register_forward_hook(lambda _, __, x: x + shift(x[:, :-1], (0, 0, 1, 0)))
    with potluck.schedule(model, "cpu") as program:
        assert not program._generator.takes_model()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_requests_that_come_and_go_in_a_small_cache_get_the_tokens_that_they_would_alone(seed):
    choices, model = random.Random(seed), llama(4, 2, kind="mistral", sliding_window=70)
    texts = [prompt(200, each)[0].tolist() for each in range(2)]
    waiting = [choices.choice(texts)[: choices.choice([1, 2, 63, 64, 65, 129, 200])] for _ in range(12)]
    waiting = [Request(tokens, len(tokens) + choices.randint(1, 4), Sampling()) for tokens in waiting]
    requests, running = list(waiting), []
    with potluck.schedule(model, "cpu") as program:
        engine = program._generator.engine
        engine.make_room([Request([1], 5 * 64, Sampling())], 5 * 64)
        while waiting or running:
            running += [waiting.pop() for _ in range(min(len(waiting), choices.randint(0, 3)))]
            engine.step(running)()
            for request in [request for request in running if len(request.tokens) == request.limit]:
                engine.release(request)
                running.remove(request)
    for request in requests:
        given = torch.tensor([request.tokens[: request.prompt]])
        assert request.tokens == greedy(model, given, request.limit - request.prompt)[0].tolist()


def test_a_prompt_shares_no_page_that_a_later_part_of_its_step_completes(program):
    short, found = program.generate(prompt(60, 8), max_new_tokens=4, eos_token_id=None), []
    longer = torch.cat([short, prompt(5)], 1)
    ids = torch.cat([torch.nn.functional.pad(short, (5, 0)), longer])
    noting = [lambda _, scores: found.append(scores) or scores]
    program.generate(ids, (ids > 0).long(), max_new_tokens=1, logits_processor=noting)
    torch.testing.assert_close(found[0][1], llama()(longer).logits[0, -1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": [-1, VOCABULARY], "pad_token_id": 0, "min_new_tokens": 3},
        {"suppress_tokens": [-1, 140, VOCABULARY]},
        {"sequence_bias": [[[7], float("inf")]]},
        {"assistant_model": None},
    ],
)
@pytest.mark.filterwarnings("error:generate takes the general path")
def test_odd_options_mean_what_they_do_to_transformers(program, options):
    found, expected = (each.generate(prompt(5), max_new_tokens=4, **options) for each in (program, llama()))
    assert torch.equal(found, expected)


@pytest.mark.slow
def test_a_prompt_that_transformers_takes_for_padding_gets_its_tokens(program):
    tokens, options = torch.tensor([[0, 0, 0], [5, 6, 0]]), {"max_new_tokens": 2, "pad_token_id": 0}
    with pytest.warns(UserWarning, match="ends in the padding token"):
        assert torch.equal(program.generate(tokens, **options), llama().generate(tokens, **options))


@pytest.mark.parametrize(
    "options",
    [{}, {"pad_token_id": 9}, {"min_length": 8, "eos_token_id": 5, "sequence_bias": [[[5], 50.0]]}],
    ids=["plain", "a guessed mask", "a length that counts the prompt"],
)
def test_options_that_are_repeated_apply_to_each_calls_own_prompt(options):
    model = copy.deepcopy(llama())
    with potluck.schedule(model, "cpu") as program:
        for ids, new, penalty in (
            ([4, 6, 7], 7, 1.0),
            ([9, 9, 8, 3], 6, 1.0),
            ([8] * 6, 9, 1.0),
            ([8] * 6, 9, 0.3),
        ):
            model.generation_config.repetition_penalty = penalty
            given = {"inputs": torch.tensor([ids]), "max_new_tokens": new, **options}
            assert program.generate(**given).tolist() == model.generate(**given).tolist()
