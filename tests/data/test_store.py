import json
import os
import pickle
import random
from functools import partial
from pathlib import Path

import pytest
import torch
from models.tiny_models import byte_pair_tokenizer, prose, sentence_piece_tokenizer

from potluck import Error
from potluck.data import corpus
from potluck.data.corpus import open_corpus
from potluck.data.samples import StoreSubset, collate, next_token_loss
from potluck.data.store import IGNORED, open_store, tokenize
from potluck.data.tokenizers import ByteTokenizer
from potluck.models.pretrained import PretrainedTokenizer, load_tokenizer
from potluck.models.small_model import Shape, SmallTransformer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
    {"role": "assistant", "content": "So long"},
]


def stored(folder, content, tokenizer=None, seq_len=200):
    path = folder / ("data.txt" if isinstance(content, str) else "data.jsonl")
    path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)), "utf-8")
    return tokenize(open_corpus(path), tokenizer or ByteTokenizer(), folder / "tokens", seq_len=seq_len)


def trained(sample):
    return [token for token in sample[1].tolist() if token != IGNORED]


def stream(store):
    return [int(store[0][0][0]), *(token for sample in store for token in trained(sample))]


@pytest.mark.parametrize("build", [byte_pair_tokenizer, sentence_piece_tokenizer])
def test_a_text_read_in_pieces_gets_the_tokens_of_the_whole(tmp_path, monkeypatch, build):
    monkeypatch.setattr(corpus, "PIECE", 200)
    tokenizer, text = build(), prose(3000, seed=1)
    store = stored(tmp_path, text, PretrainedTokenizer(tokenizer), seq_len=37)
    assert stream(store) == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]


def test_documents_are_packed_with_an_end_token_after_each(tmp_path):
    store = stored(tmp_path, [{"text": "abc"}, {"text": ""}, {"text": "de"}], seq_len=4)
    assert [(inputs.tolist(), targets.tolist()) for inputs, targets in store] == [
        ([97, 98, 99, 256], [98, 99, 256, 100]),
        ([100, 101], [101, 256]),
    ]


@pytest.mark.parametrize("build", [byte_pair_tokenizer, sentence_piece_tokenizer])
@pytest.mark.parametrize(
    ("prompt", "completion"), [("the cat", " sees a dog"), ("the cat ", "sees"), ("a sm", "all")]
)
def test_a_completion_is_trained_after_the_tokens_that_its_prompt_has_alone(
    tmp_path, build, prompt, completion
):
    tokenizer = build()
    (sample,) = stored(
        tmp_path, [{"prompt": prompt, "completion": completion}], PretrainedTokenizer(tokenizer)
    )
    asked = tokenizer(prompt)["input_ids"]
    assert sample[0].tolist() == asked + trained(sample)[:-1]
    assert tokenizer.decode(trained(sample)) == completion + "</s>"


def test_a_chat_is_trained_on_the_assistants_tokens(tmp_path):
    (sample,) = stored(tmp_path, [{"messages": CHAT}])
    assert (
        ByteTokenizer().decode(sample[0].tolist()).startswith("System: Be brief.\nUser: Hi\nAssistant: Hello")
    )
    assert trained(sample) == [*b" Hello", 256, *b" So long", 256]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_reply(tmp_path):
    tokenizer = byte_pair_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ '(think)' if loop.last and m.role == 'assistant' }}"
        "{{ m.content }};{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    first, second = stored(tmp_path, [{"messages": CHAT}], PretrainedTokenizer(tokenizer))
    assert [tokenizer.decode(trained(sample)) for sample in (first, second)] == [
        "(think)Hello;",
        "(think)So long;",
    ]
    assert "[assistant]Hello;[user]Bye;" in tokenizer.decode(second[0])


def test_a_chat_that_the_template_refuses_is_reported_with_its_line(tmp_path):
    tokenizer = byte_pair_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('no system role') if messages[0].role == 'system' }}x"
    with pytest.raises(Error, match=r"line 2: .*no system role"):
        stored(tmp_path, [{"text": "a"}, {"messages": CHAT}], PretrainedTokenizer(tokenizer))
    assert not (tmp_path / "tokens").exists()


@pytest.mark.hub
def test_a_published_chat_template_gives_its_own_tokens(tmp_path):
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    (sample,) = stored(tmp_path, [{"messages": CHAT}], PretrainedTokenizer(tokenizer))
    assert sample[0].tolist() == tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"][:-1]
    assert tokenizer.decode(trained(sample)) == "Hello<|im_end|>\nSo long<|im_end|>\n"


@pytest.mark.parametrize("seed", range(10))
def test_every_token_of_a_long_completion_is_trained_once(tmp_path, seed):
    choose = random.Random(seed)
    seq_len, prompt = choose.randrange(1, 20), "p" * choose.randrange(1, 40)
    completion = "".join(choose.choices("abcdef", k=choose.randrange(40)))
    store = stored(tmp_path, [{"prompt": prompt, "completion": completion}], seq_len=seq_len)
    assert [token for sample in store for token in trained(sample)] == [*completion.encode(), 256]
    assert all(len(sample[0]) <= seq_len and trained(sample) for sample in store)
    assert (store.divided, store.longest) == (len(prompt + completion) > seq_len, len(prompt + completion))


def test_a_store_is_reused_until_its_source_changes_or_it_is_damaged(tmp_path):
    text_file = stored(tmp_path, "abc").folder / "text.bin"
    os.utime(text_file, (0, 0))
    assert stream(stored(tmp_path, "abc\n")) == [*b"abc", 256] and text_file.stat().st_mtime == 0
    store = stored(tmp_path, "abd")
    assert stream(store) == [*b"abd", 256]
    text_file.write_bytes(b"")
    with pytest.raises(Error, match="cut short"):
        store[0]
    assert stream(stored(tmp_path, "abd")) == [*b"abd", 256]


def test_large_vocabularies_keep_their_ids(tmp_path):
    tokenizer = ByteTokenizer()
    tokenizer.size, tokenizer.end = 200_000, [199_999]
    assert stream(stored(tmp_path, "a", tokenizer)) == [97, 199_999]


def test_a_version_1_store_opens():
    folder = Path(__file__).parent / "store_v1"
    store = open_store(folder, json.loads((folder / "index.json").read_text())["source"])
    assert [sample[1].tolist() for sample in store] == [[*b"bc", 256], [IGNORED, *b"4", 256]]


def test_a_data_set_pickles_without_its_tokens(tmp_path):
    data = StoreSubset(stored(tmp_path, prose(20_000)), 5, held_out=False)
    assert len(pickle.dumps(data)) < 1000
    assert trained(pickle.loads(pickle.dumps(data))[7]) == trained(data[7])


def test_held_out_and_training_samples_partition_the_store():
    for size in range(1, 40):
        for held in range(size // 2 + 1):
            training, held_out = (list(StoreSubset(range(size), held, side)) for side in (False, True))
            assert sorted(training + held_out) == list(range(size))
            assert len(held_out) == held


def test_padding_adds_nothing_to_the_loss(tmp_path):
    samples = list(stored(tmp_path, [{"prompt": "ab", "completion": "c" * size} for size in (1, 9, 4)]))
    model = SmallTransformer(Shape(257, width=16, hidden=16, layers=1))
    total, count = next_token_loss(model, collate(samples))
    torch.testing.assert_close(total, sum(next_token_loss(model, collate([sample]))[0] for sample in samples))
    assert count == 2 + 10 + 5


@pytest.mark.parametrize("checksum", [True, False])
@pytest.mark.parametrize("name", ["text.bin", "examples.bin", "offsets.bin", "index.json"])
def test_a_store_damaged_in_place_is_built_again(tmp_path, name, checksum):
    records = [{"text": "abc"}, {"prompt": "2+2", "completion": "4"}]
    folder = stored(tmp_path, records).folder
    sound, index = (folder / name).read_bytes(), json.loads((folder / "index.json").read_text())
    index["sha256"] = index["sha256"] if checksum else None
    (folder / "index.json").write_text(
        json.dumps(index | {"text_tokens": 3} if name == "index.json" else index)
    )
    if name != "index.json":
        (folder / name).write_bytes(bytes(len(sound)))
    assert (stored(tmp_path, records).folder / name).read_bytes() == sound


@pytest.mark.parametrize("zero", [{"weight": 0}, {"weight": 0.0}, {"Weight": False}])
def test_a_reply_of_weight_0_is_context_only(tmp_path, zero):
    question, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No"}
    chats = [
        [question, reply | zero, question, reply | {"content": "Yes", "weight": 1}],
        [question, reply | zero],
    ]
    [sample] = stored(tmp_path, [{"messages": chat} for chat in chats])
    assert trained(sample) == [*b" Yes", 256]
    assert "Assistant: No" in ByteTokenizer().decode(sample[0].tolist())
    with pytest.raises(Error, match=r'line 1: in message 2, "weight" must be 0 or 1, not 0\.5'):
        stored(tmp_path, [{"messages": [question, reply | {"weight": 0.5}]}])


CALL = {"type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
CALLING = {"messages": [{"role": "user", "content": "cat"}, {"role": "assistant", "tool_calls": [CALL]}]}


@pytest.mark.parametrize(
    "written", ["{{ call.function.arguments | tojson }}", "{{ '' + call.function.arguments }}", ""]
)
def test_a_template_gets_a_calls_arguments_in_its_own_form_and_may_not_drop_them(tmp_path, written):
    (path := tmp_path / "calls.jsonl").write_text(json.dumps(CALLING))
    tokenizer = byte_pair_tokenizer()
    calls = "{% for call in m.tool_calls or [] %}" + written + "{% endfor %}"
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}" + calls + "</s>{% endfor %}"
    build = partial(
        tokenize, open_corpus(path), PretrainedTokenizer(tokenizer), tmp_path / "store", seq_len=64
    )
    if not written:
        with pytest.raises(Error, match="line 1: the model's chat template leaves out tool calls"):
            build()
        return
    targets = build()[0][1]
    assert tokenizer.decode(targets[targets != IGNORED]) == '{"x": 1}</s>'
