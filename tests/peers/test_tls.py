"""Keys, rosters, and who gets in. Every server here is the test's own, on loopback."""

import os
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from peers.problems import QUIET, Point, bowl, bowl_loss

import potluck
from potluck import peers
from potluck.peers.links import threaded
from potluck.peers.links.interface import Closed, Opened, Probed, Received
from potluck.peers.links.tls import SERVICE, TlsLink
from potluck.peers.protocol.wire import CHUNK, Kind, Message, frame
from potluck.peers.roster import Site, read_roster
from potluck.peers.site.check import check_links
from potluck.peers.site.keys import issue


@pytest.fixture
def open_link():
    with ExitStack() as stack:

        def make(site, wanted=None, roster=None, limit=100):
            roster = roster or read_roster(site["roster"])
            link = TlsLink(roster, roster.index(site["name"]), site["key"], limit, timeout=60)
            stack.enter_context(closing(link))
            if wanted is not None:
                link.listen()
                link.seek(wanted, set())
            return link

        yield make
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("potluck-link")]


def next_event(link, kind, patience=60):
    deadline = time.monotonic() + patience
    while not isinstance(event := link.poll(), kind):
        assert time.monotonic() < deadline
        link.wait(0.1)
    return event


def exchange(link, peer, chunks):
    with link.channel(peer) as channel:
        return list(channel.stream_stream(f"/{SERVICE}/Exchange")(iter(chunks), timeout=60))


def with_site(roster, place, site):
    return replace(roster, sites=(*roster.sites[:place], site, *roster.sites[place + 1 :]))


def test_a_key_is_private_stays_out_of_the_entry_and_is_never_overwritten(tmp_path):
    mask = os.umask(0)
    try:
        site = peers.keygen("lab-a", "a.example.org:7400", tmp_path / "a.key")
    finally:
        os.umask(mask)
    text = (tmp_path / "a.key").read_text()
    assert (tmp_path / "a.key").stat().st_mode & 0o777 == 0o600
    assert text.splitlines()[1] not in site.entry() and "PRIVATE" not in site.entry()
    with pytest.raises(potluck.Error, match="never overwritten"):
        peers.keygen("lab-a", "a.example.org:7400", tmp_path / "a.key")
    assert (tmp_path / "a.key").read_text() == text


@pytest.mark.parametrize(
    ("name", "address"), [("../a", "a:1"), ("a\x1b[2J", "a:1"), ("a", "a"), ("a", "a:70000")]
)
def test_a_bad_name_or_address_writes_no_key(tmp_path, name, address):
    with pytest.raises(ValueError):
        peers.keygen(name, address, tmp_path / "a.key")
    assert not list(tmp_path.iterdir())


STORED_ROSTER = (Path(__file__).parent / "stored/roster-v1.toml").read_text()


def test_a_roster_of_version_1_opens(tmp_path):
    (tmp_path / "roster.toml").write_text(STORED_ROSTER)
    roster = read_roster(tmp_path / "roster.toml")
    assert roster.names == ("lab-a", "lab-b", "lab-c") and roster.topology.neighbours == ((1,), (0, 2), (1,))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("version = 1", "version = 2", "version 2"),
        ("version = 1", "versoin = 1", "not a roster key"),
        ("version = 1", "version = ", "not valid"),
        ('name = "lab-c"', 'name = "lab-b"', "same name"),
        ("c.example.org", "b.example.org", "same address"),
        ('name = "lab-c"', "name = 3", "Site 3 needs a name"),
        ('name = "lab-c"', 'name = "lab-c"\ntopology = "star"', "above the first site"),
        (', ["lab-b", "lab-c"]', "", "disconnected"),
        ('"lab-c"]', '"lab-d"]', "no site named 'lab-d'"),
        ("BEGIN CERTIFICATE", "BEGIN PRIVATE KEY", "holds a private key"),
        ("-----END CERTIFICATE-----", "", "not PEM"),
    ],
)
def test_a_bad_roster_is_refused_with_the_reason(tmp_path, old, new, reason):
    (tmp_path / "roster.toml").write_text(STORED_ROSTER.replace(old, new))
    with pytest.raises(potluck.Error, match=reason):
        read_roster(tmp_path / "roster.toml")


def test_a_peer_says_what_is_wrong_with_its_own_identity(make_sites):
    site, other = make_sites(2)

    def train(**changes):
        peers.train(Point, bowl(0), bowl_loss, steps=1, **QUIET, **site | changes)

    with pytest.raises(potluck.Error, match="is not the key of peer-0's certificate"):
        train(key=other["key"])
    with pytest.raises(potluck.Error, match="Cannot read the key"):
        train(key="missing.key")
    with pytest.raises(ValueError, match="no site named 'lab'"):
        train(name="lab")
    with pytest.raises(ValueError, match="torchrun"):
        train(roster=None)
    with pytest.raises(potluck.Error, match=r"no neighbour after 1 s without peer-1"):
        train(wait=1)
    port = int(read_roster(site["roster"]).sites[0].address.split(":")[1])
    with socket.create_server(("127.0.0.1", port)), pytest.raises(potluck.Error, match="Cannot listen"):
        train()
    site["key"].chmod(0o644)
    with pytest.raises(potluck.Error, match="chmod 600"):
        train()


def test_only_a_wanted_member_gets_in_and_it_is_known_by_its_certificate(make_sites, open_link, tmp_path):
    sites = make_sites(4)
    roster, server = read_roster(sites[0]["roster"]), open_link(sites[0], wanted={1, 3})
    stranger = peers.keygen("peer-1", roster.sites[1].address, tmp_path / "stranger.key")
    outside = open_link(sites[1] | {"key": tmp_path / "stranger.key"}, roster=with_site(roster, 1, stranger))
    with pytest.raises(grpc.RpcError):
        exchange(outside, 0, [b""])
    with pytest.raises(grpc.RpcError, match="not a neighbour"):
        exchange(open_link(sites[2]), 0, [b""])
    plain = grpc.insecure_channel(roster.sites[0].address, [("grpc.enable_http_proxy", 0)])
    with plain as channel, pytest.raises(grpc.RpcError):
        channel.unary_unary(f"/{SERVICE}/Probe")(b"", timeout=60)
    assert server.poll() is None
    # peer-3's key, with a roster that calls it peer-1.
    renamed = with_site(roster, 1, replace(roster.sites[3], name="peer-1"))
    impostor = open_link(sites[1] | {"key": sites[3]["key"]}, roster=renamed)
    with suppress(grpc.RpcError):
        exchange(impostor, 0, [b"x"])
    assert next_event(server, Opened).connection.peer == 3


def test_a_member_at_another_members_address_is_not_trusted(make_sites, open_link):
    sites = make_sites(3)
    roster = read_roster(sites[0]["roster"])
    open_link(sites[2], wanted={0})
    misled = open_link(
        sites[0], roster=with_site(roster, 1, replace(roster.sites[1], address=roster.sites[2].address))
    )
    assert misled.probe(1).problem == "wrong certificate" and misled.probe(2).wants_us


def chunk(sequence=0, size=10):
    return next(frame(Message(Kind.UPDATE, payload=torch.zeros(size, dtype=torch.uint8)), sequence).chunks())


@pytest.mark.parametrize(
    ("chunks", "reason"),
    [
        ([chunk(size=101)], "oversized"),
        ([chunk(), chunk()], "repeated"),
        ([chunk()[:-1], b""], "truncated"),
        ([bytes(CHUNK + 1)], "connection"),
    ],
)
def test_bad_bytes_end_the_connection(make_sites, open_link, chunks, reason):
    client, server = make_sites(2)
    server = open_link(server, wanted={0})
    with suppress(grpc.RpcError):
        exchange(open_link(client), 1, chunks)
    assert reason in str(next_event(server, Closed).reason)


def connected(make_sites, open_link, limit):
    near, far = (open_link(site, wanted={1 - me}, limit=limit) for me, site in enumerate(make_sites(2)))
    near.seek({1}, {1})
    return near, far, next_event(near, Opened).connection


@pytest.mark.slow
def test_a_message_of_over_2_gib_passes(make_sites, open_link):
    size = 2**31 + 12345
    _, far, connection = connected(make_sites, open_link, size)
    payload = torch.from_numpy(np.zeros(size, np.uint8))  # Pages that are only read take no memory.
    marks = torch.tensor([0, CHUNK, 2**31 - 1, 2**31, size - 1])
    payload[marks] = torch.arange(1, 6, dtype=torch.uint8)
    assert connection.send(Message(Kind.STATE, payload=payload)) == size + 28
    received = next_event(far, Received | Closed, patience=250).message.payload
    assert received[marks].tolist() == [1, 2, 3, 4, 5] and np.count_nonzero(received.numpy()) == 5


def test_a_site_that_was_long_away_is_probed_seldom_and_dialled_when_it_returns(
    make_sites, open_link, monkeypatch
):
    sites = make_sites(2)
    near = open_link(sites[0], wanted={1})
    near.seek({1}, {1})
    next_event(near, Probed)
    monkeypatch.setattr(threaded, "_SLOWEST_PROBE", 3600)
    near._changed -= 36_000
    time.sleep(1.5)
    assert len(list(iter(near.poll, None))) <= 1
    open_link(sites[1], wanted={0}).seek({0}, {0})
    assert next_event(near, Opened).connection.peer == 1


def test_a_flood_cannot_make_the_inbox_grow(make_sites, open_link):
    _, far, connection = connected(make_sites, open_link, 10)
    for _ in range(200):
        connection.send(Message(Kind.UPDATE, payload=torch.zeros(10, dtype=torch.uint8)))
        if connection.ended.wait(0.05):
            break
    assert connection.ended.is_set()
    assert sum(isinstance(event, Received) for event in iter(far.poll, None)) <= 6


def test_a_slow_reader_cannot_make_the_outbox_grow(make_sites, open_link):
    client, server = make_sites(2)
    server, client = open_link(server, wanted={0}), open_link(client)
    hang_up, payload = threading.Event(), torch.zeros(16 * CHUNK, dtype=torch.uint8)
    with client.channel(1) as channel:
        call = channel.stream_stream(f"/{SERVICE}/Exchange")(iter(hang_up.wait, True))  # And never read.
        connection = next_event(server, Opened).connection
        for _ in range(12):
            connection.send(Message(Kind.UPDATE, payload=payload))
        assert "does not read" in str(next_event(server, Closed).reason)
        hang_up.set()
        call.cancel()


def test_check_says_what_is_wrong_with_each_link(make_sites, open_link, tmp_path):
    sites = make_sites(6, "complete")
    roster = read_roster(sites[0]["roster"])
    open_link(sites[1], wanted=set())
    # peer-2 is not running. peer-3 has a new key. peer-4 knows us by an old one. peer-5's has expired.
    renewed = peers.keygen("peer-3", roster.sites[3].address, tmp_path / "renewed.key")
    open_link(sites[3] | {"key": tmp_path / "renewed.key"}, wanted={0}, roster=with_site(roster, 3, renewed))
    open_link(
        sites[4], wanted={0}, roster=with_site(roster, 0, peers.keygen("peer-0", "a:1", tmp_path / "old.key"))
    )
    now = datetime.now(UTC)
    key, certificate = issue("peer-5", now - timedelta(days=9), now - timedelta(days=2))
    roster = with_site(roster, 5, Site("peer-5", roster.sites[5].address, certificate))
    findings = check_links(roster, "peer-0", sites[0]["key"])
    statuses = ["ok", "ok", "unreachable", "wrong certificate", "wrong certificate", "expired"]
    assert [finding.status for finding in findings] == statuses
    assert "not its own" in findings[3].detail and "refuses this site" in findings[4].detail
    assert [finding.status for finding in check_links(roster, "peer-0", sites[1]["key"])] == ["wrong key"]
    sites[5]["key"].write_text(key)
    with pytest.raises(potluck.Error, match="peer-5's certificate expired"):
        open_link(sites[5], roster=roster)


def test_a_site_that_probed_in_protocol_1_and_left_is_reported_as_one_to_upgrade(make_sites, open_link):
    sites = make_sites(2)
    new = open_link(sites[0], wanted={1})
    with open_link(sites[1]).channel(0) as channel:
        assert channel.unary_unary(f"/{SERVICE}/Probe")(b"", timeout=60)[0] == 2
    assert "is 1 there and 2 here, so upgrade potluck there" in str(new.probe(1).problem)
