"""Tokenizers from and to GGUF metadata, held to real llama.cpp on awkward text."""

import functools
import json
import pickle
import random
import re
import subprocess
import unicodedata
import warnings
from pydoc_data.topics import topics

import gguf
import jinja2
import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoConfig, AutoTokenizer, GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from potluck.errors import Error
from potluck.models.gguf.tokenizer import end_tokens, read_tokenizer, tokenizer_metadata
from potluck.models.gguf.tokenizer_reader import merges_by_score
from potluck.models.gguf.tokenizer_splits import PRE_TOKENIZERS
from potluck.models.streamers import TextStream

pytestmark = pytest.mark.filterwarnings("ignore:Unlike this model's own tokenizer")

KEY = "tokenizer.ggml."
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|user|>", "<|end|>"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}<|user|>{{ m.content }}<|end|>{% endfor %}"
PLAIN = [
    *(" ", " ", " ", "  ", "    ", " " * 21, "\n", "\n\n\n", "\r\n", " \n", "\t", "/\n"),
    *("the", "The", "object", "JSONDecoder", "isn't", "WE'LL", "they'Re", "'d", "'", "a_b", "x"),
    *("0", "12", "345", "67890", "1,000.5", "²", "४२", "!", "...", "->", "$", "~", "`", "|", "+=", "€", "“"),
    *("naïve", "мир", "世界", "ひらがな", "한글", "🎉", "👨\u200d👧", "❤"),
]
HARD = ["e\u0301", "\u0308", "हिन्दी", "ที่", "éÉ", "мИр", "\u00a0", "\u3000", "\u2028", "▁", "\ufe0f"]

# As the models' tokenizer.json files spell them.
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+END|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*END|"
    r"DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*"
)


def awkward(seed, count, pieces):
    choose = random.Random(seed)
    return ["".join(choose.choices(pieces, k=choose.randint(1, 12))) for _ in range(count)]


@functools.cache
def trained(byte_level):
    """A vocabulary and its merges. No words were split in training, so a wrong split gives other ids."""
    lines = [*topics["types"].splitlines()[:200], *awkward(0, 1500, PLAIN + HARD)]
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre.ByteLevel.alphabet(), "special_tokens": SPECIAL}
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        options = {"limit_alphabet": 110, "special_tokens": SPECIAL + [f"<0x{i:02X}>" for i in range(256)]}
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=2500, show_progress=False, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def wrapped(backend, add_bos, strip=()):
    backend.add_tokens([AddedToken(t, special=True, normalized=False, rstrip=t in strip) for t in SPECIAL])
    if add_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def byte_level(*steps, regex=False, whole_words=False, normalizer=None):
    backend = Tokenizer(models.BPE(*trained(True), ignore_merges=whole_words))
    backend.normalizer, backend.decoder = normalizer, decoders.ByteLevel()
    backend.pre_tokenizer = pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=regex)])
    tokenizer = wrapped(backend, add_bos=whole_words)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


def split(pattern, digits, end="", behavior="isolated"):
    pattern = pattern.replace("DIGITS", digits).replace("END", end) + r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    return pre.Split(Regex(pattern), behavior, invert=behavior == "removed")


def sentencepiece(strip=()):
    backend = Tokenizer(models.BPE(*trained(False), unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return wrapped(backend, add_bos=True, strip=strip)


def of_class(kind):
    vocab, merges = trained(False)
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    return kind(vocab=vocab, merges=merges, extra_special_tokens=SPECIAL[3:], add_bos_token=True, **named)


KINDS = {
    "gpt-2": lambda: byte_level(regex=True),
    "smollm": lambda: byte_level(pre.Digits(individual_digits=True), regex=True),
    "llama-bpe": lambda: byte_level(split(WORDS, r"\p{N}{1,3}"), whole_words=True),
    "dbrx": lambda: byte_level(split(WORDS, r"\p{N}{1,3}", behavior="removed")),
    "qwen2": lambda: byte_level(split(WORDS, r"\p{N}"), normalizer=normalizers.NFC()),
    "tekken": lambda: byte_level(split(CASED, r"\p{N}"), whole_words=True),
    "gpt-4o": lambda: byte_level(split(CASED, r"\p{N}{1,3}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")),
    "llama 2": sentencepiece,
    "phi-3": lambda: sentencepiece(strip=("</s>", "<|user|>", "<|end|>")),
    "gemma": lambda: of_class(GemmaTokenizer),
}


@functools.cache
def written(kind):
    return tokenizer_metadata(KINDS[kind](), 2560, [2])


def changed(kind, **keys):
    metadata = written(kind) | {KEY + name: value for name, value in keys.items()}
    return {key: value for key, value in metadata.items() if value is not None}


def write_file(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.fixture
def same_ids(llama_cpp, tmp_path):
    """Holds each tokenizer to llama.cpp on its texts. One run takes all, with a control token between."""

    def check(metadata, *cases):
        path = write_file(tmp_path / "vocabulary.gguf", metadata)
        for tokenizer, texts in cases:
            text = "<|endoftext|>".join(texts)
            (tmp_path / "text").write_bytes(text.encode())
            options = ["--ids", "--no-escape", "--log-disable"]
            ids = json.loads(llama_cpp("llama-tokenize", "-m", path, "-f", tmp_path / "text", *options))
            assert tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) == [
                metadata[KEY + "tokens"][i] for i in ids
            ]
            assert tokenizer.encode(text) == ids

    return check


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_ids_of_what_we_write_and_read(kind, same_ids):
    own, metadata = KINDS[kind](), written(kind)
    assert metadata[KEY + "pre"] == (kind if kind in PRE_TOKENIZERS else "default")
    assert len(metadata[KEY + "tokens"]) == len(metadata[KEY + "token_type"]) == 2560
    pieces = [*PLAIN, *SPECIAL, "<think>"]
    texts = awkward(1, 500, pieces + HARD)
    if kind == "phi-3":  # `tokenizers` strips any white space after a token, and llama.cpp only ASCII's.
        texts = [text for text in texts if not re.search(r">\s*[\xa0\u3000\u2028]", text)]
    plain = texts
    if kind in ("qwen2", "tekken", "gpt-4o"):  # Leave out what they are warned of.
        plain = awkward(2, 400, [piece for piece in pieces if piece != "мир"])
    same_ids(metadata, (own, plain), (read_tokenizer(metadata), texts))


@pytest.mark.slow
@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_every_name_of_a_pre_tokenizer_means_what_it_does_to_llama_cpp(name, same_ids):
    merges = written("gpt-2")[KEY + "merges"][:-1200]  # So some words are tokens that no merge makes.
    metadata = changed("gpt-2", pre=name, add_bos_token=None, merges=merges)
    same_ids(metadata, (read_tokenizer(metadata), awkward(3, 400, PLAIN + HARD)))


def test_a_file_without_a_pre_tokenizer_gets_the_default_and_a_warning(same_ids):
    metadata = changed("gpt-2", pre=None)
    with pytest.warns(UserWarning, match="does not name its pre-tokenizer"):
        same_ids(metadata, (read_tokenizer(metadata), awkward(4, 100, PLAIN)))


@pytest.mark.parametrize("prefix", [None, False])
def test_sentencepiece_with_tied_runs_of_spaces_and_user_defined_tokens(prefix, same_ids):
    """Llama 2 gives all runs of spaces one score, and Gemma has user-defined runs of white space."""
    base = written("llama 2")
    rows = zip(*(base[KEY + name] for name in ("tokens", "scores", "token_type")), strict=True)
    rows = [row for row in rows if "▁▁" not in row[0] and "\n\n" not in row[0]]
    rows += [("▁" * n, -1e9, 1) for n in (2, 4, 8, 5, 16, 12, 13, 6, 3, 7, 9, 10, 11, 14, 15)]
    rows += [("\n" * n, 0.0, 4) for n in range(2, 6)] + [("<table>", 0.0, 4)]
    tokens, scores, types = map(list, zip(*rows, strict=True))
    metadata = changed(
        "llama 2", tokens=tokens, scores=scores, token_type=types, add_space_prefix=prefix, bos_token_id=None
    )
    texts = awkward(5, 400, [*PLAIN, *HARD, *SPECIAL, "<table>"]) + [" " * n + "x" for n in range(70)]
    same_ids(metadata, (read_tokenizer(metadata), texts))


@pytest.mark.parametrize("seed", range(5))
def test_merges_are_every_cut_of_a_token_into_two_by_score(seed):
    choose = random.Random(seed)
    words = ("".join(choose.choices("ab\0▁🎉", k=choose.randint(1, 6))) for _ in range(5**seed))
    scores = {word: float(choose.randint(-50, 0)) for word in words}
    cuts = [(t[:i], t[i:]) for t in scores for i in range(len(t)) if t[:i] in scores and t[i:] in scores]
    cuts.sort(key=lambda cut: (-scores["".join(cut)], -len(cut[0])))
    assert merges_by_score(list(scores), list(scores.values())) == cuts


def test_a_start_and_an_end_token_are_added_as_the_file_says(same_ids):
    metadata = changed("llama 2", add_bos_token=False, add_eos_token=True)
    tokenizer = read_tokenizer(metadata)
    assert tokenizer.encode("") == [2]
    del tokenizer.gguf_metadata
    assert tokenizer_metadata(tokenizer, 2560, [2])[KEY + "add_eos_token"] is True
    metadata = changed("qwen2", add_bos_token=True, bos_token_id=4)
    same_ids(metadata, (read_tokenizer(metadata), ["a b"]))


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_real_tokenizers(name, pre, same_ids):
    own = PreTrainedTokenizerFast.from_pretrained(name)
    own.eos_token = own.eos_token or "<|endoftext|>"
    metadata = tokenizer_metadata(own, len(own), [own.eos_token_id])
    ours = read_tokenizer(metadata)
    assert metadata[KEY + "pre"] == pre and ours.chat_template == own.chat_template
    texts = [topics["types"], *awkward(6, 1000, [*PLAIN, *HARD, "<|im_start|>", "<|im_end|>"])]
    same_ids(metadata, (own, texts), (ours, texts))


@pytest.mark.parametrize(
    "names",
    [
        "<|eot_id|> <|eom_id|> <|im_end|> <|end_of_text|> <end_of_turn> <end_of_utterance> <eos> <EOT> _<EOT>"
        " [EOT] [EOS] <turn|>"
        " <\uff5cend▁of▁sentence\uff5c> <|fim_pad|> <|repo_name|> <|file_sep|> <|fim_prefix|>",
        "<|return|> <|call|> [PAD] <reponame> <|im_start|>",
    ],
)
def test_end_tokens_are_those_at_which_llama_cpp_stops(names, same_ids, tmp_path):
    tokens = written("gpt-2")[KEY + "tokens"][: -len(names.split())] + names.split()
    metadata = changed("gpt-2", tokens=tokens, eos_token_id=4, eot_token_id=1)
    same_ids(metadata, (read_tokenizer(metadata), names.split()))
    command = ["llama-tokenize", "-m", write_file(tmp_path / "ends.gguf", metadata), "-p", "a"]
    log = subprocess.run(command, capture_output=True, check=True).stderr.decode(errors="replace")
    assert sorted(end_tokens(metadata)) == sorted(map(int, re.findall(r"EOG token += (\d+)", log)))
    assert end_tokens(metadata)[0] == 4


def test_the_models_end_tokens_are_written_or_refused():
    own = KINDS["gpt-2"]()
    assert {2, 4, 5, 300} <= set(end_tokens(tokenizer_metadata(own, 2560, [2, 4, 5, 300])))
    with pytest.raises(Error, match="3 end tokens"):
        tokenizer_metadata(own, 2560, [4, 300, 301])
    with pytest.raises(Error, match="9999 is not among"):
        tokenizer_metadata(own, 2560, [9999])


@pytest.mark.parametrize("kind", ["llama-bpe", "llama 2", "gemma"])
def test_decoding_gives_the_text_back_whole_and_as_a_stream(kind):
    tokenizer = read_tokenizer(written(kind))
    for text in awkward(7, 60, [piece for piece in PLAIN + HARD if piece != "▁"]):
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
        prompt, pieces = tokenizer.encode("So"), []
        ids = tokenizer.encode(text, add_special_tokens=False)
        stream = TextStream(tokenizer, pieces.append, [])
        stream.put(torch.tensor([prompt]))
        for token in ids:
            stream.put(torch.tensor([token]))
        stream.end()
        assert "".join(pieces) == (" " if kind == "llama 2" else "") + text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *(("smollm", "llama"), ("tekken", "mistral"), ("qwen2", "qwen2"), ("gpt-2", "gpt2")),
        *(("llama 2", "llama"), ("phi-3", "phi3"), ("gemma", "gemma2")),
    ],
)
def test_a_tokenizer_survives_pickling_and_saving_beside_its_model(kind, family, tmp_path):
    metadata = written(kind) | {"tokenizer.chat_template": TEMPLATE, "tokenizer.chat_template.rag": "R"}
    tokenizer = read_tokenizer(metadata)
    tokenizer.save_pretrained(tmp_path)
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    texts = awkward(8, 100, PLAIN + HARD + SPECIAL)
    if family == "qwen2":  # transformers opens this family with a class of its own, which normalizes.
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    for copy in pickle.loads(pickle.dumps(tokenizer)), AutoTokenizer.from_pretrained(tmp_path):
        assert copy(texts).input_ids == tokenizer(texts).input_ids
        assert copy.chat_template == {"default": TEMPLATE, "rag": "R"}
        assert (copy.bos_token_id, copy.eos_token_id) == (1, 2)
        again = read_tokenizer(tokenizer_metadata(copy, 2560, [2]))
        assert again(texts).input_ids == tokenizer(texts).input_ids


@pytest.mark.parametrize("kind", ["tekken", "llama 2", "phi-3"])
def test_a_tokenizer_from_a_file_writes_the_same_keys_and_any_later_change(kind):
    metadata = changed(kind, fim_pre_token_id=4, add_eos_token=None, unknown_token_id=None)
    if kind != "tekken":
        metadata[KEY + "scores"] = [score / 4 for score in metadata[KEY + "scores"]]
    tokenizer = read_tokenizer(metadata | {"llama.block_count": 2})
    assert tokenizer_metadata(tokenizer, 2560, end_tokens(metadata)) == metadata

    tokenizer.chat_template, tokenizer.pad_token = {"default": "A", "tool_use": "B"}, "<unk>"
    assert tokenizer_metadata(tokenizer, 2560, []) == metadata | {
        "tokenizer.chat_template": "A",
        "tokenizer.chat_template.tool_use": "B",
        "tokenizer.chat_templates": ["tool_use"],
        KEY + "padding_token_id": 0,
    }
    tokenizer.add_tokens([AddedToken("<new>", normalized=False, rstrip=kind == "phi-3")])
    again = read_tokenizer(tokenizer_metadata(tokenizer, 2570, []))
    assert len(again) == 2570 and again.encode("a<new> b") == tokenizer.encode("a<new> b")


def test_chat_templates_run_in_the_sandbox():
    chat = [{"role": "user", "content": "Hi"}]
    assert (
        read_tokenizer(written("llama 2")).apply_chat_template(chat, tokenize=False) == "<s><|user|>Hi<|end|>"
    )
    tokenizer = read_tokenizer(written("llama 2") | {"tokenizer.chat_template": "{{ ''.__class__.__mro__ }}"})
    with pytest.raises(jinja2.exceptions.SecurityError):
        tokenizer.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("gpt-2", {"model": None}, "has no tokenizer"),
        ("gpt-2", {"model": "bert"}, "of the kind 'bert'"),
        ("gpt-2", {"pre": "kimi-k2"}, "pre-tokenizer is 'kimi-k2'"),
        ("gpt-2", {"pre": 3}, "pre is of type int, not str"),
        ("gpt-2", {"tokens": None}, "tokens is missing"),
        ("gpt-2", {"tokens": "abc"}, "tokens is of type str"),
        ("gpt-2", {"tokens": [1, 2]}, "tokens holds values of type int"),
        ("gpt-2", {"tokens": ["a", "b", "b"]}, "'b' more than once"),
        ("gpt-2", {"token_type": [1]}, "token_type has 1 entries for 2560"),
        ("gpt-2", {"token_type": [9] * 2560}, "token_type holds 9"),
        ("gpt-2", {"merges": None}, "merges is missing"),
        ("gpt-2", {"merges": ["ab"]}, "merges holds 'ab'"),
        ("gpt-2", {"merges": ["Q Q"]}, "merges holds 'Q Q'"),
        ("gpt-2", {"eos_token_id": 2560}, "eos_token_id is 2560"),
        ("gpt-2", {"eos_token_id": -2}, "eos_token_id is -2"),
        ("gpt-2", {"eos_token_id": True}, "eos_token_id is of type bool"),
        ("gpt-2", {"add_bos_token": True, "bos_token_id": None}, "bos_token_id is missing"),
        ("llama 2", {"scores": None}, "scores is missing"),
        ("llama 2", {"scores": [0.0]}, "scores has 1 entries"),
        ("llama 2", {"scores": [float("nan")] * 2560}, "holds NaN"),
    ],
)
def test_damaged_or_unknown_metadata_is_named(kind, keys, message):
    with pytest.raises(Error, match=message):
        read_tokenizer(changed(kind, **keys))


def test_a_chat_templates_name_cannot_be_a_path():
    with pytest.raises(Error, match="not a plain word"):
        read_tokenizer(written("gpt-2") | {"tokenizer.chat_template.../x": "A"})


def test_scores_that_say_nothing_give_the_order_of_ids_and_a_warning():
    with pytest.warns(UserWarning, match="all have one score"):
        tokenizer = read_tokenizer(changed("llama 2", scores=[-1000.0] * 2560))
    texts = awkward(9, 50, PLAIN)
    assert tokenizer(texts).input_ids == sentencepiece()(texts).input_ids


def altered(kind, **parts):
    tokenizer = KINDS[kind]()
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    return tokenizer


def with_token(kind, **options):
    tokenizer = KINDS[kind]()
    tokenizer.add_tokens([AddedToken("<new>", **options)])
    return tokenizer


def with_fewer_merges(kind, **options):
    vocab, merges = trained(kind != "llama 2")
    return altered(kind, model=models.BPE(vocab, merges[:-300], **options))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (object, "has no tokenizer.json"),
        (lambda: altered("gpt-2", model=models.WordPiece(trained(True)[0])), "WordPiece"),
        (lambda: altered("gpt-2", model=models.BPE(*trained(True), dropout=0.1)), "no dropout"),
        (lambda: altered("gpt-2", model=models.BPE(trained(True)[0], [])), "no merges"),
        (lambda: altered("gpt-2", normalizer=normalizers.Lowercase()), "no Lowercase normalizer"),
        (lambda: altered("gpt-2", pre_tokenizer=pre.ByteLevel(add_prefix_space=True)), "with the step"),
        (lambda: byte_level(split(WORDS, r"\p{N}{1,2}")), "no pre-tokenizer"),
        (lambda: altered("llama 2", model=models.BPE(*trained(False))), "a token for every byte"),
        (lambda: altered("llama 2", normalizer=None, pre_tokenizer=pre.Metaspace()), "does not prepare"),
        (lambda: with_token("gpt-2", lstrip=True), "beside '<new>'"),
        (lambda: with_token("llama 2", rstrip=True), "beside '<new>'"),
        (lambda: with_fewer_merges("gpt-2", ignore_merges=True), "would give other ids"),
        (lambda: with_fewer_merges("llama 2", byte_fallback=True), "would give other ids"),
        (
            lambda: altered("gpt-2", post_processor=processors.BertProcessing(("<|end|>", 5), ("<s>", 1))),
            "other tokens around",
        ),
    ],
)
def test_what_llama_cpp_would_tokenize_otherwise_is_refused(make, message):
    with pytest.raises(Error, match=message):
        tokenizer_metadata(make(), 2560, [2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (KINDS["qwen2"], "NFC"),
        (KINDS["tekken"], "combining marks"),
        (KINDS["phi-3"], "only ASCII white space"),
        (lambda: of_class(LlamaTokenizer), "adds a space after every special token"),
        (lambda: with_token("dbrx", lstrip=True, rstrip=True), "keeps the white space"),
    ],
)
def test_a_difference_that_llama_cpp_has_for_a_whole_family_is_a_warning(make, message):
    with pytest.warns(UserWarning, match=message):
        tokenizer_metadata(make(), 2560, [2])


@pytest.mark.parametrize("kind", ["llama-bpe", "llama 2", "gemma"])
def test_an_exact_description_gives_no_warning(kind):
    with warnings.catch_warnings(action="error"):
        assert tokenizer_metadata(KINDS[kind](), 2560, [2]) == written(kind)


def test_only_added_tokens_may_lie_beyond_the_models_embeddings():
    own = KINDS["gpt-2"]()
    with pytest.warns(UserWarning, match="will not know '<think>'"):
        assert len(tokenizer_metadata(own, len(own) - 1, [2])[KEY + "tokens"]) == len(own) - 1
    with pytest.raises(Error, match="the model only 1000"):
        tokenizer_metadata(own, 1000, [2])
