"""Real processes, real sockets, real signals."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from peers import sites
from peers.problems import blobs, classify, optimum

from potluck import peers
from potluck.bench.harness.processes import free_addresses
from potluck.bench.peers.sites import write_roster
from potluck.peers.links.cluster import ClusterLink

ROOT = Path(__file__).parents[2]


def outcome(child):
    while not isinstance(report := child.read(), dict):
        pass
    return report


def wait_for_neighbours(child, expected):
    while (report := child.read()) != expected:
        assert not isinstance(report, dict), f"it ended without ever linking with {expected}"


def assert_at_optimum(children, members):
    outcomes = [outcome(children[member]) for member in members]
    for facts in outcomes:
        assert facts["x"] == outcomes[0]["x"] and not facts["stopped"]
        assert (torch.tensor(facts["x"], dtype=torch.float64) - optimum(members)).abs().max() < 1e-9
    return outcomes


def simulated(count):
    models, data = [sites.start_of(me) for me in range(count)], [blobs(me) for me in range(count)]
    return [sites.summary(result) for result in peers.simulate(models, data, classify, **sites.LEARN)]


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As in the children, for sums in the same order.
    yield
    torch.set_num_threads(threads)


def test_tls_gives_the_simulations_result_to_the_bit(start, make_sites, one_thread):
    children = {
        me: start(sites.report_learning, me, site) for me, site in reversed(list(enumerate(make_sites(4))))
    }
    assert [children[me].read() for me in range(4)] == simulated(4)


@pytest.mark.slow
def test_torchrun_gives_the_simulations_result_to_the_bit_twice_in_one_job(tmp_path, one_thread):
    (tmp_path / "job.py").write_text(
        "import json, os\nfrom peers import sites\nme = int(os.environ['RANK'])\n"
        "results = [sites.learn(me, topology='ring') for _ in range(2)]\n"
        "with open(f'{me}.json', 'w') as file: json.dump(results, file)\n"
    )
    port = free_addresses(1)[0].split(":")[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    path = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "src")])
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [*command, f"--master-port={port}", "job.py"], cwd=tmp_path, env=environment, check=True, timeout=200
    )
    for me, expected in enumerate(simulated(3)):
        assert json.loads((tmp_path / f"{me}.json").read_text()) == [expected, expected]


@pytest.mark.gpu
def test_a_peer_on_a_gpu_trains_with_one_on_a_cpu(start, make_sites):
    devices = ["cuda:0", "cpu"]
    children = [
        start(sites.descend, me, site, {"steps": 150, "devices": devices[me]})
        for me, site in enumerate(make_sites(2))
    ]
    assert_at_optimum(children, [0, 1])


def launch(start, roster, special, **options):
    return [start(sites.descend, me, site, options | special.get(me, {})) for me, site in enumerate(roster)]


def test_after_a_kill_the_others_link_around_the_gap_and_reach_their_optimum(start, make_sites):
    children = launch(start, make_sites(4), {1: {"signals": {10: signal.SIGKILL}}}, steps=180)
    wait_for_neighbours(children[0], [2, 3])
    assert assert_at_optimum(children, [0, 2, 3])[0]["absent"] == ("peer-1",)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signalled_peer_leaves_at_that_step_with_its_work_saved(start, make_sites, tmp_path, number):
    special = {0: {"signals": {10: number}, "checkpoint_dir": tmp_path / "saved"}}
    children = launch(start, make_sites(3), special, steps=150)
    left = outcome(children[0])
    assert left["stopped"] and left["steps"] == 10 and (tmp_path / "saved/step-00000010").is_dir()
    assert_at_optimum(children, [1, 2])


@pytest.mark.slow
def test_a_killed_peer_rejoins_from_its_checkpoint(start, make_sites, tmp_path):
    (dawdle := tmp_path / "dawdle").touch()
    roster, options = make_sites(4), {"steps": 300, "dawdle": dawdle}
    saving = {"checkpoint_dir": tmp_path / "saved", "checkpoint_every": 8}
    children = launch(start, roster, {1: saving | {"signals": {10: signal.SIGKILL}}}, **options)
    wait_for_neighbours(children[0], [2, 3])
    children[1] = start(sites.descend, 1, roster[1], options | saving | {"checkpoint_every": 1000})
    wait_for_neighbours(children[0], [1, 3])
    dawdle.unlink()
    assert assert_at_optimum(children, [0, 1, 2, 3])[1]["resumed_from"] == 8


@pytest.mark.slow
def test_a_frozen_peer_is_dropped_and_rejoins_when_it_thaws(start, make_sites, tmp_path):
    (dawdle := tmp_path / "dawdle").touch()
    children = launch(
        start, make_sites(4), {1: {"signals": {10: signal.SIGSTOP}}}, steps=300, timeout=3, dawdle=dawdle
    )
    wait_for_neighbours(children[0], [2, 3])
    os.kill(children[1].process.pid, signal.SIGCONT)
    wait_for_neighbours(children[0], [1, 3])
    dawdle.unlink()
    assert_at_optimum(children, [0, 1, 2, 3])


@pytest.mark.slow
def test_a_peer_that_is_busy_for_longer_than_the_timeout_is_not_dropped(start, make_sites):
    children = launch(start, make_sites(2), {1: {"pause": (5, 7)}}, steps=150, timeout=4)
    assert [facts["changes"] for facts in assert_at_optimum(children, [0, 1])] == [1, 1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
@pytest.mark.sweep(keep=1)
def test_the_cluster_link_is_repaired_too(start, tmp_path, number):
    (dawdle := tmp_path / "dawdle").touch()
    shared = {"steps": 180, "timeout": 4, "dawdle": dawdle}
    options = [shared | {"signals": {10: number} if me == 1 else {}} for me in range(4)]
    children = [start(sites.descend_in_cluster, me, tmp_path / "store", 4, options[me]) for me in range(4)]
    wait_for_neighbours(children[0], [2, 3])
    dawdle.unlink()
    assert_at_optimum(children, [0, 2, 3])


@pytest.mark.slow
def test_a_cluster_peer_whose_notice_stands_still_is_not_taken_for_alive():
    store = torch.distributed.HashStore()
    with closing(ClusterLink(store, 0, 0, 30)) as near, closing(ClusterLink(store, 1, 0, 30)) as far:
        assert near.probe(1).alive and near.probe(2).problem == "not started"
        time.sleep(0.5)  # It posts a notice that the other has not seen, and then freezes.
        with far._posting:
            assert not near.probe(1).alive


@pytest.fixture
def make_hosts(request):
    if os.geteuid() or not all(map(shutil.which, ("ip", "nft", "tc"))):
        pytest.skip("needs root, iproute2 and nftables")

    def make(count):
        hosts = sites.Hosts(count)
        request.addfinalizer(hosts.close)
        hosts.build()
        return hosts

    return make


@pytest.mark.slow
def test_across_namespaces_with_loss_a_partition_heals(make_hosts, start, tmp_path):
    (dawdle := tmp_path / "dawdle").touch()
    hosts = make_hosts(4)
    hosts.filter(loss=1)
    roster = write_roster(tmp_path, [f"{address}:7400" for address in hosts.addresses])
    places = {me: {"namespace": name} for me, name in enumerate(hosts.names)}
    children = launch(start, roster, places, steps=280, timeout=3, dawdle=dawdle)
    wait_for_neighbours(children[0], [1, 3])
    hosts.filter(loss=1, apart={0, 1})
    wait_for_neighbours(children[0], [1])
    wait_for_neighbours(children[2], [3])
    hosts.filter(loss=1)
    wait_for_neighbours(children[0], [1, 3])
    dawdle.unlink()
    assert_at_optimum(children, [0, 1, 2, 3])


@pytest.mark.slow
def test_a_message_that_takes_longer_than_the_timeout_at_5_mbit_arrives(make_hosts, start, tmp_path):
    hosts = make_hosts(2)
    hosts.limit("5mbit")
    roster = write_roster(tmp_path, [f"{address}:7400" for address in hosts.addresses])
    children = [
        start(sites.swap_one_message, me, roster[me], hosts.names[me], 3_500_000, 4) for me in range(2)
    ]
    for child in children:
        assert isinstance(seconds := child.read(), float), seconds
        assert seconds > 4


@pytest.mark.slow
def test_the_example_trains_four_real_peers():
    example = subprocess.run(
        [sys.executable, ROOT / "examples/peers.py"], capture_output=True, text=True, timeout=250
    )
    assert example.returncode == 0, example.stderr
    scores = [float(line.split("gets ")[1].split("%")[0]) for line in example.stdout.splitlines()]
    assert len(scores) == 4 and min(scores) > 95
