"""A replica of the server, on a thread and with a real pipe: what it makes, and in which order."""

import copy
import json
import multiprocessing
import random
import threading
from contextlib import contextmanager, suppress

import peft
import pytest
import torch
import transformers
from inference.tiny_models import VOCABULARY, llama
from models.tiny_models import byte_pair_tokenizer

import potluck
from potluck.inference.generation.sampling import Sampling
from potluck.inference.pretrained import Setup
from potluck.inference.serving import replica
from potluck.inference.serving.messages import Closed, Inbox, Job, Sizes
from potluck.server.grammars import grammar

pytestmark = pytest.mark.slow


class Replica:
    def __init__(self, pipe):
        self.pipe = pipe
        self.ready = self.read()

    def read(self):
        assert self.pipe.poll(200)
        if isinstance(message := self.pipe.recv(), Exception):
            raise message
        return message

    def reports(self, count):
        """Until so many jobs have ended."""
        found = []
        while count:
            found.append(self.read())
            count -= sum(bool(event.finish) for event in found[-1].events)
        return found

    def run(self, *jobs):
        """Each job's events."""
        self.pipe.send(jobs)
        events = [event for report in self.reports(len(jobs)) for event in report.events]
        return [[event for event in events if event.id == job.id] for job in jobs]


@contextmanager
def running(model, devices="cpu", tokenizer=None, memory=None, batch=8, **sizes):
    """`model` is a model, or its folder."""
    near, far = multiprocessing.Pipe()
    named = not isinstance(model, torch.nn.Module)
    setup, inbox = Setup(str(model) if named else "", devices, memory=memory, dtype="fp32"), Inbox(far)

    def work():
        with suppress(Closed):
            try:
                if named:
                    replica.serve(inbox, setup, Sizes(batch, **sizes))
                else:
                    replica.serve_text(
                        model, tokenizer or byte_pair_tokenizer(), inbox, setup, Sizes(batch, **sizes)
                    )
            except Closed:
                raise
            except Exception as error:
                inbox.send(error)

    (thread := threading.Thread(target=work)).start()
    try:
        yield Replica(near)
    finally:
        near.close()
        thread.join()


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY), k=count)


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    made = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
    )
    return made[0, -count:].tolist()


def made(events):
    assert not events[-1].error
    return [event.token for event in events]


def test_a_long_prompt_stalls_neither_a_reply_nor_a_short_prompt_after_it():
    with running(llama(), chunk=64) as own:
        own.pipe.send([Job(0, tokens(5), 500)])
        own.read()
        own.pipe.send([Job(1, tokens(500, 1), 1), Job(2, tokens(9, 2), 1)])
        steps = [
            [event.id for event in report.events]
            for report in own.reports(2)
            if report.unread or len(report.events) > 1
        ]
    assert len(steps) >= 8 and all(0 in step for step in steps)
    assert 1 in steps[-1] and any(2 in step for step in steps[:3])


def test_jobs_that_outgrow_a_full_cache_wait_and_get_their_own_tokens(monkeypatch):
    monkeypatch.setattr("potluck.inference.serving.continuous._AHEAD", 8)
    model = llama(4, 2)
    jobs = [Job(i, tokens(20 + 30 * i, i), 120 - 20 * i) for i in range(4)]
    with running(model, chunk=64, cache_tokens=4 * 64) as own:
        own.pipe.send(jobs)
        reports = own.reports(len(jobs))
    assert max(report.running for report in reports) >= 2 and reports[-1].cache_tokens == 0
    assert max(report.cache_tokens for report in reports) <= 4 * 64
    for job in jobs:
        events = [event for report in reports for event in report.events if event.id == job.id]
        assert made(events) == greedy(model, job.prompt, job.max_tokens)


@pytest.mark.parametrize("device", ["cpu", "vulkan:0", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_job_that_fails_or_is_cancelled_harms_no_other(device, monkeypatch):
    if device not in [each.id for each in potluck.list_devices()]:
        pytest.skip("needs a Vulkan driver")
    monkeypatch.setattr(
        "potluck.inference.serving.continuous._AHEAD", 1
    )  # Pages run out within a few tokens.
    model = copy.deepcopy(llama(4, 2))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.model.embed_tokens.weight.data[1] = torch.inf
    monkeypatch.setattr(
        "potluck.inference.serving.sizing.CHUNK_ALONE", 64
    )  # Fewer shapes are compiled ahead.
    with running(model, device, batch=4, chunk=64, cache_tokens=512) as own:
        own.pipe.send([Job(9, tokens(3), 100)])
        own.read()
        own.pipe.send([9])
        plain, broken, scored, also_broken, moved = own.run(
            Job(0, tokens(60), 9),
            Job(1, [*tokens(60), 1], 9),
            Job(2, tokens(70), 4, alternatives=0, scores_prompt=True),
            Job(3, [1], 9, alternatives=0),
            Job(4, tokens(60), 9, made=greedy(model, tokens(60), 2)),
        )
    assert made(plain) == greedy(model, tokens(60), 9) and made(moved) == made(plain)[2:]
    assert all(len(each) == 1 and "NaN" in each[0].error for each in (broken, also_broken))
    text = torch.tensor([tokens(70) + made(scored)])
    expected = model(text[:, :-1]).logits.log_softmax(-1).gather(2, text[:, 1:, None]).flatten().tolist()
    found = [chance.logprob for chance in (*scored[0].prompt_chances, *(event.chance for event in scored))]
    assert found == pytest.approx(expected, abs=1e-4)


def test_the_cache_and_the_context_are_what_memory_holds():
    model = llama(4, 2, layers=8)
    limit = sum(each.nbytes for each in model.parameters()) + 700_000
    with running(model, memory=str(limit), batch=2) as own:
        context = own.ready.capacity.context
        assert 64 <= context == own.ready.capacity.cache_tokens < 512
        prompts = [tokens(context - 3, seed) for seed in range(2)]
        found = own.run(*(Job(i, prompt, 3) for i, prompt in enumerate(prompts)))
    assert list(map(made, found)) == [greedy(model, prompt, 3) for prompt in prompts]


def test_a_quantized_model_is_served_with_its_adapter(tmp_path):
    base = llama.__wrapped__(8, 2)
    base.resize_token_embeddings(320, mean_resizing=False)
    base.save_pretrained(tmp_path / "base")
    byte_pair_tokenizer().save_pretrained(tmp_path / "base")
    potluck.save(*potluck.load(tmp_path / "base"), tmp_path / "base.gguf", quantize="q8_0")
    model, tokenizer = potluck.load(tmp_path / "base.gguf", dtype="fp32")
    untuned = greedy(model, tokens(9), 6)
    tuned = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    ).eval()
    potluck.save(tuned, tokenizer, tmp_path / "tuned", merge=False)
    with running(tmp_path / "tuned", chunk=64) as own:
        assert made(own.run(Job(0, tokens(9), 6))[0]) == greedy(tuned, tokens(9), 6) != untuned
        assert not own.ready.note


def test_the_general_path_serves_in_turn_and_chooses_as_the_engine_does():
    sampling = Sampling(temperature=1.0, top_k=20, presence_penalty=1.0, logit_bias={7: 2.0}, seed=3)
    job, other = (
        Job(0, tokens(5), 6, sampling, alternatives=1, scores_prompt=True),
        copy.deepcopy(llama(4, 2)),
    )
    other.generate = other.generate  # A generate of the model's own is not for the engine.
    other.generation_config.repetition_penalty = 5.0
    with running(llama(4, 2), chunk=64) as own:
        (expected,) = own.run(job)
    with running(other) as own:
        own.pipe.send([Job(9, tokens(5), 500), 9])
        found, moved = own.run(job, Job(1, tokens(5), 6, sampling, made=made(expected)[:2]))
        assert "general path" in own.ready.note
    assert made(found) == made(expected) == made(expected)[:2] + made(moved)
    ours, theirs = (
        [each.logprob for each in (*events[0].prompt_chances, events[-1].chance)]
        for events in (found, expected)
    )
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_a_model_with_an_encoder_is_served():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 5.0}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    ).eval()
    with running(model) as own:
        assert made(own.run(Job(0, tokens(7), 4))[0]) == greedy(model, tokens(7), 4)


def test_a_strict_call_keeps_to_its_schema_from_its_name_on_and_the_text_around_it_is_free():
    model, tokenizer = llama.__wrapped__(4, 2), byte_pair_tokenizer()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.eos_token_id = None  # To this tokenizer it is a quotation mark.
    rules = grammar([('"paint", "arguments": ', {"const": {"coats": 2}}, "}")], "tools", spaced=True)
    starts = [
        'A {"name": "',
        'A <call>\n{"name":',
        '<call>{"name":"paint", "arguments": {"coats": 2}}, {"name": "',
    ]
    jobs = [
        Job(i, tokens(3), len(begun) + 45, grammar=rules, call_marker="<call>", made=begun)
        for i, begun in enumerate(tokenizer(starts).input_ids)
    ]
    with running(model, tokenizer=tokenizer, chunk=64) as own:
        free, *calling = map(made, own.run(*jobs))
    assert free == greedy(model, tokens(3) + jobs[0].made, 45)
    for start, rest in zip(starts[1:], calling, strict=True):
        text = start + tokenizer.decode(rest)
        call, end = json.JSONDecoder().raw_decode(text, start.rindex("{"))
        assert call == {"name": "paint", "arguments": {"coats": 2}} and end < len(text)
