"""One server, through OpenAI's own client and through lm-eval."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from models.tiny_models import WORDS, prose
from server.served import CONTEXT, eventually, served

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # The completions route.

HELLO = [{"role": "user", "content": "the café"}]
PAINT = {
    "type": "object",
    "properties": {
        "shade": {"$ref": "#/$defs/shade"},
        "coats": {"type": "integer", "minimum": 1, "maximum": 3},
    },
    "required": ["shade", "coats"],
    "additionalProperties": False,
    "$defs": {"shade": {"enum": ["red", "écru"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "description": "", "parameters": PAINT}},
    {
        "type": "function",
        "function": {"name": "rest", "description": "", "parameters": {"additionalProperties": False}},
    },
]


@pytest.fixture(scope="module")
def server(reference):
    with served(reference.folder, "--chunk", 64, "--allow-origin", "http://localhost:3000/") as server:
        yield server


def tokens(count, seed):
    return random.Random(seed).choices(range(1, 320), k=count)


def test_a_chat_gets_transformers_reply_whole_or_streamed(server, reference):
    expected, prompt = reference.text(HELLO, 40), len(reference.tokens(HELLO))
    whole = server.chat(HELLO, max_completion_tokens=40)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt, 40)
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("the ", "café")]}]
    *chunks, last = server.chat(parts, max_tokens=40, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens) == ([], prompt + 40)
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    loud = server.chat(HELLO, max_tokens=1, extra_body={"chat_template_kwargs": {"loud": True}})
    assert loud.usage.prompt_tokens == prompt + 1


def forcing(text):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": text}}}


@pytest.mark.parametrize(
    ("stop", "expected"),
    [(None, '"日本語 🎉 日本"'), ("語 🎉", '"日本'), (["語!", "🎉 日本?"], '"日本語 🎉 日本"')],
)
def test_characters_and_stop_strings_that_span_tokens_stream_whole(server, stop, expected):
    options = {"response_format": forcing("日本語 🎉 日本"), "stop": stop, "logprobs": True}
    choices = [chunk.choices[0] for chunk in server.chat(HELLO, stream=True, **options)]
    assert "".join(choice.delta.content or "" for choice in choices) == expected
    assert choices[-1].finish_reason == "stop"
    spelled = [bytes(entry.bytes) for choice in choices for entry in choice.logprobs.content]
    assert b"".join(spelled).decode().startswith(expected) and len(spelled) > len(expected)


def test_the_end_token_ends_a_reply_but_not_before_min_tokens(server):
    ended = server.complete("a", logit_bias={0: 100}, extra_body={"min_tokens": 3})
    assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 4)


def test_penalties_and_bias_are_those_of_a_plain_loop(server, reference):
    prompt = text = tokens(9, 0)
    for _ in range(30):
        scores = reference.model(torch.tensor([text])).logits[0, -1].detach()
        scores[70] += 5
        seen = torch.tensor(text).unique()
        scores[seen] = torch.where(scores[seen] > 0, scores[seen] / 0.7, scores[seen] * 0.7)
        counts = torch.tensor(text[9:], dtype=torch.int64).bincount(minlength=320)
        text = [*text, int((scores - 0.6 * counts + 0.4 * (counts > 0)).argmax())]
    options = {"logit_bias": {70: 5}, "frequency_penalty": 0.6, "presence_penalty": -0.4}
    found = server.complete(prompt, 30, extra_body={"repetition_penalty": 0.7}, **options).choices[0].text
    assert found == reference.tokenizer.decode(text[9:]) != reference.text(prompt, 30)


def test_a_seed_repeats_each_of_n_choices_and_each_filter_narrows_them(server, reference):
    def texts(**options):
        return [choice.text for choice in server.complete("the cat", temperature=1.5, n=3, **options).choices]

    assert texts(seed=1) == texts(seed=1) == texts(seed=1, logprobs=1) != texts(seed=2)
    assert len({*texts(seed=1), *texts(), *texts()}) == 9
    for narrow in ({"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}):
        assert texts(extra_body=narrow) == [reference.text("the cat", 8)] * 3


def test_echo_gives_the_logprobs_of_prompts_of_any_length_even_if_they_are_cached(server, reference):
    prompts = [tokens(length, 1) for length in (1, 2, 64, 65, 66, 200)]
    server.complete(prompts[-1])
    for prompt, choice in zip(
        prompts, server.complete(prompts, 3, echo=True, logprobs=2).choices, strict=True
    ):
        text = prompt + reference.greedy(prompt, 3)
        expected, found = reference.logprobs(text[:-1]), choice.logprobs
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[1:] == pytest.approx(
            expected[range(len(expected)), text[1:]].tolist(), abs=1e-4
        )
        best = [value for top in found.top_logprobs[1:] for value in list(top.values())[:2]]
        assert best == pytest.approx(expected.topk(2).values.flatten().tolist(), abs=1e-4)
    (only,) = server.complete("the café runs", 0, echo=True, logprobs=0).choices
    assert only.text == "".join(only.logprobs.tokens) == "the café runs"
    assert [
        only.text[at:][: len(t)]
        for at, t in zip(only.logprobs.text_offset, only.logprobs.tokens, strict=True)
    ] == only.logprobs.tokens


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.8}])
def test_a_reply_keeps_to_its_schema(server, options):
    class Coat(pydantic.BaseModel):
        shade: Literal["red", "écru"]
        dry: bool

    options = {"model": "tiny", "messages": HELLO, "n": 4, "seed": 0, "temperature": 0} | options
    reply = server.client.chat.completions.parse(response_format=Coat, **options)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Coat] * 4
    free = server.client.chat.completions.create(
        response_format={"type": "json_object"}, max_tokens=5, **options
    )
    assert all(choice.message.content.startswith("{") for choice in free.choices)


def test_a_required_call_is_valid_and_can_be_sent_back_with_its_result(server, reference):
    named = {"type": "function", "function": {"name": "paint"}}
    (choice,) = server.chat(HELLO, tools=TOOLS, tool_choice=named).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "paint")
    jsonschema.validate(arguments := json.loads(call.function.arguments), PAINT)
    options = {"tools": TOOLS, "tool_choice": "required", "n": 8, "seed": 0, "temperature": 5}
    with server.client.chat.completions.stream(model="tiny", messages=HELLO, **options) as stream:
        streamed = stream.get_final_completion().choices
    assert {each.message.tool_calls[0].function.name for each in streamed} == {"paint", "rest"}

    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    reply = server.chat([*HELLO, choice.message, result], tools=TOOLS, max_tokens=8)
    made = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "paint", "arguments": arguments}}],
    }
    prompt = reference.tokenizer.apply_chat_template(
        [*HELLO, made, result], TOOLS, add_generation_prompt=True
    )
    assert reply.choices[0].message.content == reference.text(prompt.input_ids, 8)


def test_greedy_tokens_are_the_same_in_any_company(server, reference):
    draws = random.Random(0)
    prompts = [
        tokens(draws.choice([1, 63, 64, 130, 300]), draws.randrange(3)) + tokens(2, i) for i in range(40)
    ]
    others = [{}, {"logprobs": 2}, {"temperature": 1, "presence_penalty": 1}, {"logprobs": 1, "echo": True}]
    with ThreadPoolExecutor(40) as threads:
        replies = list(threads.map(lambda i: server.complete(prompts[i], 12, **others[i % 4]), range(40)))
    for i in (i for i in range(40) if i % 4 < 2):
        assert replies[i].choices[0].text == reference.text(prompts[i], 12)


def test_a_prefix_is_read_once_although_it_takes_many_chunks(server):
    before = server.metric("cached_prompt_tokens_total")[0]
    server.complete([tokens(1280, 9) + tokens(9, i) for i in range(4)], n=2)
    assert server.metric("cached_prompt_tokens_total")[0] - before >= 7 * 1280
    assert server.complete([*tokens(1280, 9), 1]).usage.prompt_tokens_details.cached_tokens == 1280


def test_a_client_that_leaves_frees_its_cache(server):
    made = server.metric("generated_tokens_total")[0]
    stream, _ = server.endless()
    assert server.metric("cache_used_tokens")[0] > 0
    stream.close()
    with pytest.raises(openai.APITimeoutError):
        server.complete("a", 8000, n=8, timeout=0.3, extra_body={"ignore_eos": True})
    eventually(lambda: server.metric("cache_used_tokens") == server.metric("requests_running") == [0])
    assert server.metric("generated_tokens_total")[0] - made < 8000


@pytest.mark.parametrize(
    ("given", "status", "param"),
    [
        ({"reasoning_effort": "high"}, 400, "reasoning_effort"),
        ({"store": True}, 400, "store"),
        ({"temperature": "1"}, 400, "temperature"),
        ({"n": 129}, 400, "n"),
        ({"stop": ["a", ""]}, 400, "stop[1]"),
        ({"logit_bias": {"320": 1}}, 400, "logit_bias"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"max_tokens": CONTEXT}, 400, "messages"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, 400, "max_tokens"),
        ({"model": "other"}, 404, "model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, None),
        ({"messages": [{"role": "user", "content": "x" * (CONTEXT + 1)}]}, 400, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages[0].content[0].type",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            400,
            "response_format",
        ),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"chat_template_kwargs": {"tokenize": True}}, 400, "chat_template_kwargs"),
        ({"prompt": [[1], [320]]}, 400, "prompt"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ({"prompt": "a", "best_of": 3}, 400, "best_of"),
        ({"prompt": ["a"] * 17, "n": 128}, 400, "prompt"),
        ({"input": "a"}, 400, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, given, status, param):
    route = "completions" if "prompt" in given else "embeddings" if "input" in given else "chat/completions"
    response = server.http(f"/v1/{route}", {"messages": HELLO} | given if "chat" in route else given)
    error = json.loads(response.data)["error"]
    assert (response.status, error["param"], error["type"]) == (status, param, "invalid_request_error")


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"{", 400), (b"[]", 400), (b"[" * 9999, 400), (b'{"prompt": "a", "top_p": NaN}', 400), (None, 405)],
)
def test_a_malformed_request_gets_openais_form_of_error(server, body, status):
    response = server.http("/v1/completions", body)
    assert response.status == status and json.loads(response.data)["error"]["message"]


def test_a_web_page_is_let_in_only_from_an_allowed_origin(server):
    body, allowed = {"prompt": "a", "max_tokens": 1}, "http://localhost:3000"
    for headers in (
        {"Origin": "http://localhost:3001"},
        {"Origin": "null"},
        {"Host": "rebound.test"},
        {"Sec_Fetch_Site": "cross-site"},
    ):
        assert (
            server.http("/v1/completions", body, **headers).status
            == server.http("/v1/models", **headers).status
            == 403
        )
    asking = server.http(
        "/v1/completions", method="OPTIONS", Origin=allowed, Access_Control_Request_Method="POST"
    )
    for response in (
        asking,
        server.http("/v1/completions", body, Origin=allowed, Sec_Fetch_Site="same-site"),
    ):
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, allowed)


def test_prompts_are_not_logged(server):
    server.complete("a private matter")
    server.http("/v1/completions", {"prompt": "a private matter", "n": 0})
    assert (
        "private" not in server.log.read_text()
        and "Serving tiny at http://127.0.0.1:" in server.log.read_text()
    )


def test_lm_eval_gives_the_score_of_its_transformers_backend(server, reference, tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    draws = random.Random(0)
    questions = [prose(draws.randint(3, 90), seed) for seed in range(24)]
    documents = [
        {
            "question": each,
            "choices": draws.sample(WORDS, 3),
            "label": i % 3,
            "reply": reference.text(each, 4 + i % 2),
        }
        for i, each in enumerate(questions)
    ]
    (tmp_path / "task.json").write_text(json.dumps(documents))
    files = {"data_files": {"test": str(tmp_path / "task.json")}, "cache_dir": str(tmp_path)}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "doc_to_text": "question",
    }
    tasks = {
        "choosing": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        "writing": {
            "output_type": "generate_until",
            "doc_to_target": "reply",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    options = {"tasks": list(tasks), "task_manager": manager, "batch_size": 4, "bootstrap_iters": 0}
    remote = {"model": "tiny", "base_url": f"{server.url}/v1/completions", "tokenizer": str(reference.folder)}
    ours = lm_eval.simple_evaluate("local-completions", remote, **options)
    theirs = lm_eval.simple_evaluate(
        "hf", {"pretrained": str(reference.folder), "dtype": "float32"}, device="cpu", **options
    )
    assert ours["results"] == theirs["results"]
    assert (
        0 < ours["results"]["choosing"]["acc,none"] < 1
        and 0 < ours["results"]["writing"]["exact_match,none"] < 1
    )
    found, expected = (
        [logprob for sample in each["samples"]["choosing"] for logprob, _ in sample["filtered_resps"]]
        for each in (ours, theirs)
    )
    assert found == pytest.approx(expected, abs=1e-3)
