"""Every shape of record, in every container, gives the chat that it stands for."""

import csv
import gzip
import io
import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest

from potluck import Error
from potluck.data import files
from potluck.data.columns import parse_columns
from potluck.data.containers import splits
from potluck.data.corpus import Passage, open_corpus
from potluck.data.records import Chat, Completion, WeightedChat

PAIRS = [
    ("Capital of Côte d'Ivoire?", "Yamoussoukro, since 1983; not Abidjan."),
    ("Bond", "007"),
    ("NA", "1e3"),
    ('Say "hi"', '"Hi," she said.\nThen\tshe left.'),
    ("Größe in €?", "Très grand, déjà vu"),
]


def turns(*contents, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[i % 2], content), strict=True)) for i, content in enumerate(contents)]


CHATS = [Chat(turns(*pair)) for pair in PAIRS]
SYSTEM = {"role": "system", "content": "Be brief."}
SHAPES = {
    "openai": lambda q, a: {"messages": turns(q, a)},
    "parts": lambda q, a: {"messages": turns([{"type": "text", "text": q}], [{"type": "text", "text": a}])},
    "sharegpt": lambda q, a: {"conversations": turns(q, a, keys=("from", "value"), roles=("human", "gpt"))},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "questions": lambda q, a: {"id": "1", "Question": q, "Answer ": a},
    "input and output": lambda q, a: {"input": q, "output": a},
    "trl": lambda q, a: {"prompt": turns(q), "completion": turns(q, a)[1:]},
}


def table(records, cell=json.dumps, **options):
    writer = csv.DictWriter(text := io.StringIO(), records[0], **options)
    writer.writeheader()
    writer.writerows({k: v if isinstance(v, str) else cell(v) for k, v in row.items()} for row in records)
    return text.getvalue()


def parquet(records):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), saved := io.BytesIO())
    return saved.getvalue()


CONTAINERS = {
    "a.jsonl": lambda records: "\n".join(map(json.dumps, records)),
    "array.json": lambda records: json.dumps(records, indent=2),
    "array.jsonl": json.dumps,
    "wrapped.json": lambda records: json.dumps({"version": 1, "data": records}, indent=1),
    "indented.jsonl": lambda records: "\n".join(json.dumps(each, indent=1) for each in records),
    "a.csv": table,
    "pandas.csv": lambda records: table(records, cell=repr),
    "a.tsv.gz": lambda records: gzip.compress(table(records, delimiter="\t").encode()),
    "a.parquet": parquet,
}


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path, columns=None, **options):
    return [record for _, record in open_corpus(path, columns=parse_columns(columns), **options)]


def read_one(tmp_path, value, columns=None, **options):
    (record,) = read(written(tmp_path / "one.jsonl", json.dumps(value)), columns, **options)
    return record


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_shape_in_every_container_gives_the_same_chats(tmp_path, name):
    digests = set()
    for shape in SHAPES.values():
        corpus = open_corpus(written(tmp_path / name, CONTAINERS[name]([shape(*pair) for pair in PAIRS])))
        assert [record for _, record in corpus] == CHATS
        digests.add(corpus.digest)
    assert len(digests) == 1


QUESTIONS = [SHAPES["questions"](*pair) for pair in PAIRS]
SEMICOLONS = table(QUESTIONS, delimiter=";")
SAVED = {
    "excel.csv": table(QUESTIONS).encode("utf-8-sig"),
    "european.CSV": SEMICOLONS.encode("cp1252"),
    "hint.csv": "sep=;\r\n" + SEMICOLONS,
    "title.csv": "Text;;\r\n;;\r\n" + SEMICOLONS + ";;\r\n\r\n",
    "joined.csv": table(QUESTIONS[:2]) + "\ufeff" + table(QUESTIONS[2:]),
    "unicode text.txt": table(QUESTIONS, delimiter="\t").encode("utf-16"),
    "quoted.csv": table(QUESTIONS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_a_spreadsheet_saved_it(tmp_path, name):
    assert read(written(tmp_path / name, SAVED[name])) == CHATS


@pytest.mark.parametrize("seed", range(10))
def test_any_text_comes_back_from_tables_and_arrays_wherever_blocks_end(tmp_path, monkeypatch, seed):
    choose = random.Random(seed)
    monkeypatch.setattr(files, "_BLOCK", choose.randrange(3, 90))
    texts = ["a" + "".join(choose.choices('b,;\t|"\n []{}\\é', k=choose.randrange(30))) for _ in range(20)]
    records = [{"prompt": q, "completion": a} for q, a in zip(texts[::2], texts[1::2], strict=True)]
    contents = {"a.csv": table(records, delimiter=choose.choice(",;\t")), "a.json": json.dumps(records)}
    for name, content in contents.items():
        assert read(written(tmp_path / name, content), encoding="utf-8") == [Completion(**r) for r in records]


def test_a_table_of_one_column_keeps_its_commas(tmp_path):
    found = read(written(tmp_path / "a.csv", 'text\nOne, two\n"Three; four"\n'))
    assert found == [Passage("One, two", True), Passage("Three; four", True)]


def test_columns_gives_other_names_or_numbers(tmp_path):
    german = table([{"Frage, kurz": q, "text": "no", "Antwort": a} for q, a in PAIRS], delimiter=";")
    path = written(tmp_path / "a.csv", german)
    assert read(path, "question=frage, kurz,answer=Antwort") == CHATS
    assert read(written(tmp_path / "b.csv", german.partition("\n")[2]), "question=1,answer=3") == CHATS
    assert read(written(tmp_path / "n.csv", "1,2"), "question=1,answer=2") == [Chat(turns("1", "2"))]
    assert read(written(tmp_path / "c.csv", "1,2\n3,4"), "none") == [Passage("1,2\n3,4", True)]
    assert read_one(tmp_path, {"prompt": "a", "chosen": "b"}, "completion=chosen") == Completion("a", "b")
    with pytest.raises(Error, match=r'answer=Reply does not fit; found "Frage, kurz", "text", "Antwort"'):
        read(path, "question=Frage, kurz,answer=Reply")
    for wrong in ("Frage", "query=", "frage=question", "answer=a,answer=b"):
        with pytest.raises(ValueError, match="--columns cannot take"):
            parse_columns(wrong)


REFUSED = {
    "names.csv": ("Frage,Antwort\nWer?,Ich\n", 'found "Frage", "Antwort"'),
    "label.csv": ("Frage,Art\nWer?,text\nWas?,Bild\n", 'found "Frage", "Art"'),
    "tabs.txt": ("Frage\tAntwort\n" + "Wer?\tIch\n" * 9, "is a table"),
    "comma.csv": ("question,answer\nWho?,Me\nWhy?,Well, because\n", "line 3: 3 cells, but the table has 2"),
    "quote.csv": ('question,answer\n"Who?,Me\nWhy?,So\n', "line 2: the quotes do not pair up"),
    "formula.csv": ("question,answer\nWho?,#NAME?\n", "took its text for a formula"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", '"answer" appears twice'),
    "two.json": ('[{"question": "a", "answer": "b", "solution": "c"}]', "could each be the answer"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: not JSON"),
    "float.json": ('[{"question": "a", "answer": 1e3}]', 'record 1: "answer" must be a string'),
    "image.jsonl": (json.dumps({"messages": turns([{"type": "image"}], "b")}), "a part of type 'image'"),
    "alone.jsonl": (json.dumps({"messages": turns("a")}), 'line 1: no "assistant" message answers'),
    "book.xlsx": (b"PK\3\4\0\0\0\0\x08\0\0\0", 'Save the sheet as "CSV UTF-8"'),
    "cut.parquet": (b"PAR1\0\0", "Could not read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_be_misread_is_refused_with_its_cause(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(Error, match=re.escape(cause)):
        open_corpus(written(tmp_path / name, content))


@pytest.mark.parametrize("line", ["Text, and more of it", "Roses are red,", "\tx = 1;", "Question, answer"])
def test_prose_and_code_are_not_taken_for_a_table(tmp_path, line):
    text = "\n".join([line] + [line if "Question" not in line else "No table this."] * 9)
    assert read(written(tmp_path / "a.txt", text)) == [Passage(text, True)]


@pytest.mark.parametrize("name", ["a.csv", "array.json", "a.parquet"])
def test_records_with_no_answer_are_left_out_and_counted(tmp_path, name):
    records = [*QUESTIONS, SHAPES["questions"]("Total", " "), SHAPES["questions"]("", "5")]
    corpus = open_corpus(written(tmp_path / name, CONTAINERS[name](records)))
    assert [record for _, record in corpus] == CHATS
    assert corpus.remarks.left_out == 2 and corpus.remarks.first_left_out.endswith('"Answer " is empty.')


def test_system_prompts_inputs_and_histories_take_their_places(tmp_path):
    record = {"system": "Be brief.", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": 5}
    assert read_one(tmp_path, record) == Chat([SYSTEM, *turns("a", "b", "c\n\nd", "5")])
    assert read_one(tmp_path, {"system": "Be brief.", "messages": turns("a", "b")}).messages[0] == SYSTEM


def test_replies_in_a_prompt_of_messages_are_only_context(tmp_path):
    chat = turns("a", "b", "c", "d")
    record = {"system": "Be brief.", "prompt": chat[:3], "completion": chat[3:]}
    assert read_one(tmp_path, record) == WeightedChat([SYSTEM, *chat], None, (2,))


def test_tool_calls_are_the_same_in_every_dialect(tmp_path):
    call, tools = {"name": "add", "arguments": {"x": 1}}, [{"name": "add"}]
    as_text = call | {"arguments": '{"x": 1}'}

    def openai(**reply):
        return {"messages": [*turns("a"), {"role": "assistant", **reply}], "tools": tools}

    shared = turns("a", json.dumps(call), keys=("from", "value"), roles=("human", "function_call"))
    expected = Chat(**openai(content="", tool_calls=[{"type": "function", "function": call}]))
    for record in (
        openai(content=None, tool_calls=[{"type": "function", "function": as_text}]),
        openai(content=None, function_call=as_text),
        {"conversations": shared, "tools": json.dumps(tools)},
    ):
        assert read_one(tmp_path, record) == expected
    other = openai(content="", tool_calls=[{"type": "function", "function": call | {"arguments": {"y": 2}}}])
    assert read(written(tmp_path / "a.parquet", parquet([vars(expected), other]))) == [
        expected,
        Chat(**other),
    ]


@pytest.mark.parametrize("rules", [1, 2])
def test_earlier_rules_read_as_they_did(tmp_path, rules):
    calls = [{"function": {"name": "f", "arguments": "{}"}}]
    chat = [*turns("a"), {"role": "assistant", "content": "", "tool_calls": calls}]
    written(tmp_path / "a.csv", "Frage,Antwort\nWer?,Ich")
    written(tmp_path / "b.txt", '{"question": "a", "answer": "b"}')
    written(tmp_path / "c.parquet", parquet(QUESTIONS))
    written(tmp_path / "test.jsonl", json.dumps({"system": "no", "messages": chat}))
    written(tmp_path / "train.jsonl", json.dumps({"text": "c", "instruction": "no", "output": "no"}))
    texts = ["Frage,Antwort\nWer?,Ich", '{"question": "a", "answer": "b"}']
    assert read(tmp_path, rules=rules) == [*(Passage(t, True) for t in texts), Chat(chat), Passage("c", True)]


def test_a_folders_splits_are_kept_apart(tmp_path):
    for split, records in {"train": QUESTIONS[:3], "dev": QUESTIONS[3:4], "test": QUESTIONS[4:]}.items():
        written(tmp_path / f"data/{split}-00000-of-00001.parquet", parquet(records))
    assert read(tmp_path) == CHATS[:3] and read(tmp_path, evaluating=True) == CHATS[3:4]
    assert [record for _, record in open_corpus(tmp_path).split("test")] == CHATS[4:]
    written(tmp_path / "more.csv", table(QUESTIONS))  # Then the names may mean anything.
    assert len(read(tmp_path)) == 10


@pytest.mark.slow
def test_what_the_datasets_library_saves_or_fetches_is_read(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    records = [SHAPES["sharegpt"](*pair) for pair in PAIRS]
    parts = {"train": records[:3], "test": records[3:]}
    saved = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in parts.items()})
    saved.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == CHATS[:3] and read(tmp_path / "saved/test") == CHATS[3:]

    # The library takes a folder for a repository of that name.
    for split, rows in parts.items():
        written(tmp_path / f"owner/chats/{split}.jsonl", CONTAINERS["a.jsonl"](rows))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(splits, "is_hub_name", lambda path: True)
    assert sorted(splits.fetch("owner/chats")) == ["test", "train"]
    assert read(Path("owner/chats:default")) == CHATS[:3]
    assert read(Path("owner/chats:test")) == read(Path("owner/chats:default:test")) == CHATS[3:]
    with pytest.raises(Error, match=r"has no 'dev'\. Its subsets are default, and its splits train, test"):
        read(Path("owner/chats:dev"))


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(written(tmp_path / "data/a.txt", "a").parent.parent)
    names = ["owner/chats", "owner/chats:main:test", "data/chats", "owner/chats.jsonl", "chats", "a/b/c"]
    assert [name for name in names if splits.is_hub_name(Path(name))] == names[:2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["array.jsonl", "a.csv"])
def test_reading_holds_a_bounded_part_of_an_array_or_a_table(tmp_path, name):
    path = written(tmp_path / name, CONTAINERS[name]([{"question": "a " * 20_000, "answer": "b"}] * 400))
    open_corpus(written(tmp_path / "b.txt", "small"))  # chardet loads its tables once, whatever the file.
    tracemalloc.start()
    assert open_corpus(path).records == 400
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8_000_000
