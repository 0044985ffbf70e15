import json

import pytest
import torch
from peers import sites
from safetensors.torch import load_file

from potluck.bench.harness.processes import free_addresses
from potluck.bench.peers import sites as bench


@pytest.fixture
def begin(start, tmp_path):
    return lambda line: start(sites.command, tmp_path, *line.split())


@pytest.mark.slow
def test_two_sites_go_from_keygen_to_one_model(begin, tmp_path):
    entries = []
    for name, address in zip("ab", free_addresses(2), strict=True):
        status, entry, _ = begin(f"peers keygen {name} --address {address}").read()
        assert status == 0 and "PRIVATE" not in entry
        entries.append(entry)
        (tmp_path / f"{name}.txt").write_text(f"Site {name} keeps these words to itself. " * 30)
    (tmp_path / "roster.toml").write_text("".join(entries), "utf-16")  # as PowerShell's >> writes it
    status, _, errors = begin("peers check").read()
    assert status == 0 and errors == "Not UTF-8, so read as UTF-16: roster.toml.\n"
    assert begin("peers check --encoding utf-8").read()[0] == 2
    status, output, _ = begin("peers check --name a --json").read()
    assert status == 1 and [row["status"] for row in json.loads(output)] == ["ok", "unreachable"]
    assert [
        child.read()[0] for child in [begin(f"peers check --name {name} --wait 60") for name in "ab"]
    ] == [0, 0]

    flags = "--steps 6 --seq-len 16 --batch-size 4 --eval-every 3 --devices cpu --plot --json"
    for child in [
        begin(f"peers train --name {name} --data {name}.txt --out {name} {flags}") for name in "ab"
    ]:
        status, output, errors = child.read()
        assert status == 0, errors
        assert json.loads(output)["steps"] == 6
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in "ab"), rtol=0, atol=0
    )
    rows = [json.loads(line) for line in (tmp_path / "a/metrics.jsonl").read_text().splitlines()]
    assert {"train", "eval", "distance", "bytes_sent", "seconds"} <= rows[-1].keys()
    assert begin("peers plot a b --show distance --out both.png").read()[0] == 0
    assert all((tmp_path / name).read_bytes()[1:4] == b"PNG" for name in ("both.png", "a/peers.png"))


@pytest.mark.slow
def test_sites_with_one_model_and_two_tokenizers_are_refused(begin, make_sites, tmp_path):
    import transformers

    from potluck.data.tokenizers import ByteTokenizer

    config = transformers.GPT2Config(vocab_size=257, n_positions=16, n_embd=4, n_layer=1, n_head=1)
    model, children = transformers.GPT2LMHeadModel(config), []
    (tmp_path / "text.txt").write_text("Words for two sites. " * 30)
    for place, site in enumerate(make_sites(2)):
        model.save_pretrained(folder := tmp_path / site["name"])
        ByteTokenizer().save(folder, chat=False)
        described = json.loads((folder / "tokenizer.json").read_text())
        described["model"]["vocab"] |= {"<0x00>": place, "<0x01>": 1 - place}
        (folder / "tokenizer.json").write_text(json.dumps(described))
        flags = " ".join(f"--{flag} {site[flag]}" for flag in ("roster", "name", "key"))
        children.append(
            begin(f"peers train {flags} --model {folder} --data text.txt --out out{place} --steps 2")
        )
    for status, _, errors in [child.read() for child in children]:
        assert status == 2 and "in the digests, tokenizer is" in errors


def test_simulate_tries_a_topology(begin, tmp_path):
    (tmp_path / "text.txt").write_text("Words for three peers to share out. " * 30)
    line = "peers simulate --peers 3 --topology star --data text.txt --out run --steps 3 --seq-len 16"
    status, output, errors = begin(f"{line} --json").read()
    assert status == 0, errors
    report = json.loads(output)
    assert report["spectral_gap"] == pytest.approx(1 / 3)
    assert [row["neighbours"] for row in report["peers"]] == [2, 1, 1]
    assert report["peers"][0]["bytes_sent"] > 1.5 * report["peers"][1]["bytes_sent"]
    assert "held-out loss" in begin(line).read()[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("peers keygen a --address nowhere", "HOST:PORT"),
        ("peers check", "Cannot read the roster"),
        ("peers train --steps 3", "Give --roster and --name"),
        ("peers train --name a --epochs 3", "not --epochs"),
        ("peers simulate --bits 5", "--bits takes"),
        ("peers simulate --topology mesh", "no topology named"),
        ("peers plot .", "holds no peer's checkpoint"),
        ("bench peers --cases speed", "--cases takes"),
    ],
)
def test_a_mistake_prints_one_message_and_exits_2(begin, line, message):
    status, _, errors = begin(line).read()
    assert status == 2 and message in errors and errors.count("\n") == 1


@pytest.mark.slow
def test_64_peers_send_by_their_neighbours_and_converge_by_the_gap(begin):
    status, output, errors = begin("bench peers --cases scale --json").read()
    assert status == 0, errors
    assert [row["met"] for row in json.loads(output)] == [True] * 6


@pytest.mark.slow
def test_the_benchmark_times_real_links_and_training_goes_on_within_10_s_of_a_kill():
    rows = [*bench.step_time(3, None), *bench.link_speed(2, 2), *bench.recovery()]
    assert [row.unit for row in rows] == ["ms", "ms", "MB/s", "s"] and all(row.ours > 0 for row in rows)
    assert rows[0].met is None and rows[0].detail == "NVFlare was not run"
    assert rows[-1].ours < 10
