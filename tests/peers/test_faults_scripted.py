"""Faults at exact moments, on the in-process link. test_processes.py repeats them with real processes."""

import math
import random
import threading

import pytest
import torch
from peers.problems import Point, Scripted, error, sgd

import potluck
from potluck.bench.peers import digits
from potluck.bench.peers.simulated import through_faults
from potluck.peers.protocol.wire import PROTOCOL, Kind, Message, frame


@pytest.fixture(autouse=True)
def closed_afterwards():
    """Left to the collector, a simulation would put torch's random state back during a later test."""
    yield
    while Scripted.opened:
        Scripted.opened.pop().close()


def assert_one_model_at_optimum(results, members, tolerance=1e-9):
    assert sorted(results) == sorted(members)
    for result in results.values():
        assert not result.stopped
        assert torch.equal(result.model.x, results[members[0]].model.x)
        assert error(result, members) < tolerance


@pytest.mark.parametrize("bits", [4, None])
@pytest.mark.slow
def test_survivors_link_around_the_gap_and_reach_their_own_optimum(bits):
    run = Scripted("ring", 5, steps=400, bits=bits, optimizer=sgd(0.1)).start(*range(5))
    run.until(30)
    run.kill(2)
    run.until(40, peer=1)
    assert run.neighbours(1) == [0, 3]
    results = run.finish()
    assert_one_model_at_optimum(results, [0, 1, 3, 4])
    assert results[0].absent == ("peer-2",)


@pytest.mark.parametrize(
    ("topology", "size", "dead"),
    [
        ("star", 5, [0]),
        ("star", 5, [0, 2]),
        ("ring", 7, [1, 2, 5]),
        ("torus", 9, [1, 2, 4, 5]),
        ("ring", 2, [1]),
    ],
)
@pytest.mark.slow
def test_survivors_stay_connected_whoever_dies(topology, size, dead):
    run = Scripted(topology, size, steps=250).start(*range(size))
    run.until(10)
    run.kill(*dead)
    assert_one_model_at_optimum(run.finish(), [peer for peer in range(size) if peer not in dead])


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_restarted_peer_rejoins_at_its_neighbours_step_and_rate(tmp_path, checkpoints):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 20} if checkpoints else {}
    schedule = lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.8, 200)  # noqa: E731
    run = Scripted("ring", 4, steps=280, scheduler=schedule, **options).start(*range(4))
    run.until(25, peer=1)
    run.kill(0)
    run.until(60, peer=1)
    run.start(0, model=lambda: Point(50.0))
    run.until(70)
    assert run.records[0].lr == pytest.approx(0.2 * (1 - 0.2 * 69 / 200))
    assert run.neighbours(1) == [0, 2]
    results = run.finish()
    assert_one_model_at_optimum(results, [0, 1, 2, 3])
    assert results[0].resumed_from == (20 if checkpoints else 0)
    losses = results[0].loss_history
    assert len(losses) == 280 and math.isnan(losses[40]) and max(losses[70:]) < 100


@pytest.mark.slow
def test_a_stretch_of_peers_that_restart_together_catch_up_without_replaying():
    run = Scripted("ring", 7, steps=400).start(*range(7))
    run.until(5)
    run.kill(2, 3, 4, 5)
    run.until(100)
    run.start(2, 3, 4, 5)
    results = run.finish()
    assert_one_model_at_optimum(results, list(range(7)))
    assert all(math.isnan(results[peer].loss_history[50]) for peer in (2, 3, 4, 5))


def test_a_peer_whose_neighbours_are_all_dead_rejoins_across_the_gap():
    run = Scripted("ring", 6, steps=250).start(*range(6))
    run.until(5)
    run.kill(2, 3, 4)
    run.until(20)
    run.start(3)
    assert_one_model_at_optimum(run.finish(), [0, 1, 3, 5])


def test_each_side_of_a_partition_goes_on_and_they_merge_when_it_heals():
    run = Scripted("ring", 6, steps=400).start(*range(6))
    run.until(10)
    run.network.cut({0, 1, 2}, {3, 4, 5})
    run.until(150)
    assert (run.neighbours(0), run.neighbours(3)) == ([1, 2], [4, 5])
    run.network.heal()
    run.until(170)
    assert (run.neighbours(0), run.neighbours(3)) == ([1, 5], [2, 4])
    assert_one_model_at_optimum(run.finish(), list(range(6)))


def test_a_peer_that_ran_ahead_alone_goes_back_to_the_others_step():
    schedule = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)  # noqa: E731
    run = Scripted("ring", 4, steps=300, scheduler=schedule).start(*range(4))
    run.until(10)
    run.network.cut({3}, {0, 1, 2})
    run.until(20)
    for _ in range(100):
        next(run.runs[3])
    assert run.records[3].step > 100
    run.network.heal()
    run.until(40)
    assert run.records[3].step < 45
    assert run.records[3].lr == pytest.approx(0.2 * 0.999 ** (run.records[3].step - 1))
    assert_one_model_at_optimum(run.finish(), [0, 1, 2, 3])


@pytest.mark.parametrize("weighting", ["equal", "samples"])
def test_peers_that_start_minutes_apart_end_as_if_they_had_started_together(weighting):
    together = Scripted("ring", 5, steps=10, weighting=weighting).start(*range(5), model=lambda: Point(1.0))
    apart = Scripted("ring", 5, steps=10, weighting=weighting)
    for peer in (3, 2, 4, 0, 1):
        apart.start(peer, model=lambda: Point(1.0 + peer))  # noqa: B023
        apart.turns(20)
        apart.network.clock += 300
    for one, other in zip(
        together.finish().values(), dict(sorted(apart.finish().items())).values(), strict=True
    ):
        assert one.loss_history == other.loss_history and torch.equal(one.model.x, other.model.x)


def test_a_peer_that_never_comes_is_waited_for_only_so_long():
    results = Scripted("ring", 4, steps=200, wait=1).start(1, 2, 3).finish()
    assert_one_model_at_optimum(results, [1, 2, 3])
    with pytest.raises(potluck.Error, match="peer-1 has no neighbour after 1 s without peer-0, peer-2"):
        Scripted("ring", 4, steps=200, wait=1).start(1).finish()


@pytest.mark.parametrize("victim", [0, 1, 3])
def test_a_death_at_any_moment_of_the_final_average_leaves_the_others_with_one_model(victim):
    for delay in range(9):
        run = Scripted("ring", 6, steps=3).start(*range(6))
        run.until(2)
        run.turns(delay)
        if victim in run.runs:
            run.kill(victim)
        results = list(run.finish().values())
        assert not any(result.stopped for result in results)
        # One side of the ring may hold the average that the other now has to do without.
        assert all(torch.equal(result.model.x, results[0].model.x) for result in results)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_any_run_of_faults_that_ends_in_health_ends_at_the_full_optimum(seed):
    draw = random.Random(seed)
    size, local_steps = draw.randint(3, 6), draw.choice([1, 1, 2])
    topology = draw.choice(["ring", "star", "complete", "random"])
    run = Scripted(
        topology, size, steps=250 * local_steps, local_steps=local_steps, optimizer=sgd(0.2 / local_steps)
    )
    run.start(*range(size)).until(3)
    for _ in range(10):
        peer = draw.randrange(size)
        fault = draw.choice(["toggle", "toggle", "cut", "heal"])
        if fault == "toggle" and peer not in run.runs:
            run.start(peer)
        elif fault == "toggle" and len(run.runs) > 1:
            run.kill(peer)
        elif fault == "cut":
            run.network.cut(
                side := set(draw.sample(range(size), draw.randint(1, 2))), set(range(size)) - side
            )
        else:
            run.network.heal()
        run.turns(draw.randint(0, 12))
    run.network.heal()
    run.start(*set(range(size)) - set(run.runs))
    assert_one_model_at_optimum(run.finish(), list(range(size)), tolerance=1e-6)


def test_a_stopped_peer_leaves_within_a_step_with_its_work_saved(tmp_path):
    stop = threading.Event()
    run = Scripted("ring", 4, steps=200, checkpoint_dir=tmp_path).start(0, 1, 2).start(3, stop=stop)
    run.until(12, peer=3)
    stop.set()
    results = run.finish()
    left = results.pop(3)
    assert left.stopped and len(left.loss_history) == 12
    assert (tmp_path / "peer-3/step-00000012").is_dir()
    assert_one_model_at_optimum(results, [0, 1, 2])


@pytest.mark.slow
def test_digits_reach_the_target_accuracy_and_traffic_through_a_partition_and_a_restart():
    results = through_faults(0, partition=(200, 400), restart=(500, 700))
    assert math.isnan(results[3].loss_history[600]) and not any(r.absent for r in results.values())
    assert max(result.bytes_sent for result in results.values()) < 36e6
    assert digits.accuracy(results[0].model) >= 93.3  # Pooled training reaches 94.3.


def test_a_finished_run_remembers_whose_weights_it_lacks(tmp_path):
    run = Scripted("ring", 3, steps=6, checkpoint_dir=tmp_path).start(0, 1, 2)
    run.until(2)
    run.kill(1)
    run.finish()
    assert Scripted("ring", 3, steps=6, checkpoint_dir=tmp_path).start(0).finish()[0].absent == ("peer-1",)


def poison(payload):
    payload = payload.clone()
    payload[:8] = 0xFF  # NaN, as a float64 or as bf16 scales.
    return payload


TAMPERING = {
    "non-finite": lambda message: [Message(Kind.UPDATE, message.step, payload=poison(message.payload))],
    "truncated": lambda message: [Message(Kind.UPDATE, message.step, payload=message.payload[:-8])],
    "oversized": lambda message: [Message(Kind.UPDATE, message.step, payload=message.payload.repeat(50))],
    "repeated": lambda message: [message, message],
    "out of turn": lambda message: [Message(Kind.STATE, 0, payload=message.payload)],
}


@pytest.mark.parametrize("bits", [4, None])
@pytest.mark.parametrize("fault", TAMPERING)
@pytest.mark.slow
def test_a_bad_message_drops_that_link_and_leaves_the_model_intact(fault, bits, caplog):
    run = Scripted("ring", 3, steps=250, bits=bits, optimizer=sgd(0.12)).start(0, 1, 2)
    run.until(5)
    connection = run.network.links[1].connections[0]
    send = connection.send
    connection.send = lambda message: sum(map(send, TAMPERING[fault](message)))
    run.until(15)
    assert "peer-0 dropped the link to peer-1" in caplog.text and fault in caplog.text
    assert run.neighbours(0) == [2]
    assert_one_model_at_optimum(run.finish(), [0, 1, 2])


@pytest.mark.parametrize("seed", range(4))
def test_no_well_formed_message_crashes_a_peer(seed):
    draw = random.Random(seed)
    values = [
        None,
        True,
        -1,
        0,
        1,
        0.5,
        2.0,
        math.nan,
        10**30,
        "",
        "peer-1",
        [],
        [[]],
        [[0, 1, 2, [9]]],
        [7],
        {},
    ]
    names = ["name", "terms", "running", "linked", "digest", "weight", "facts", "label", "absent", "leaving"]
    for kind in Kind:
        run = Scripted("ring", 2, steps=6, wait=1).start(0, 1)
        run.turns(draw.randint(4, 12))
        if 1 in run.runs and (connection := run.network.links[1].connections.get(0)):
            payload = torch.zeros(draw.choice([0, 7, 34, 48]), dtype=torch.uint8)
            connection.send(
                Message(kind, draw.choice([0, 3, 2**60]), {n: draw.choice(values) for n in names}, payload)
            )
            run.turns(2)
        if 1 in run.runs:
            run.kill(1)
        assert run.finish()[0].model.x.isfinite().all()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"bits": 8}, "bits is 8 there and 4 here"),
        ({"steps": 11}, "steps is 11 there and 10 here"),
        ({"optimizer": sgd(0.5)}, "lr is 0.5 there and 0.2 here"),
        ({"algorithm": "dgd"}, "algorithm is dgd there and tracking here"),
        (
            {"model": lambda: Point(dtype=torch.float32)},
            r"tensor layout, x is float32 \[6\].* there and float64",
        ),
    ],
)
def test_the_handshake_names_each_difference(change, named):
    with pytest.raises(potluck.Error, match=f"peer-0 cannot train with peer-1: .*{named}"):
        Scripted("ring", 2, steps=10).start(0, **change).start(1).finish()


def test_the_handshake_names_another_protocol_version():
    run = Scripted("ring", 2, steps=10).start(0, 1)
    run.network.tick()
    head = frame(Message(Kind.HELLO), 0).head
    run.network.links[0].connections[1].feed(head[:2] + bytes([PROTOCOL + 1]) + head[3:])
    with pytest.raises(potluck.Error, match=f"protocol version is {PROTOCOL + 1} there and {PROTOCOL} here"):
        run.finish()


def test_a_latecomer_with_other_settings_is_refused_and_the_run_goes_on(caplog):
    run = Scripted("ring", 3, steps=200).start(0, 1, 2)
    run.until(5)
    run.kill(2)
    with pytest.raises(potluck.Error, match="bits is 4 there and 8 here"):
        run.start(2, bits=8).finish()
    run.kill(2)
    assert_one_model_at_optimum(run.finish(), [0, 1])
    assert "dropped the link to peer-2: bits is 8 there and 4 here" in caplog.text


@pytest.mark.parametrize(("topology", "wrong"), [("ring", 2), ("star", 2), ("star", 0)])
def test_waiting_peers_outlive_a_wrong_one_and_train_with_it_once_it_is_mended(topology, wrong, caplog):
    first, second = (peer for peer in range(3) if peer != wrong)
    run = Scripted(topology, 3, steps=200).start(first).start(wrong, bits=8)
    run.turns(1200)  # They meet thrice, and neither can tell which is wrong.
    assert caplog.text.count(f"peer-{wrong} cannot train with peer-{first}: bits is 8 there and 4 here") == 1
    with pytest.raises(potluck.Error, match=f"cannot train with peer-{wrong}: bits is 4 there and 8 here"):
        run.start(second).finish()
    run.kill(wrong)
    assert_one_model_at_optimum(run.start(wrong).finish(), [0, 1, 2])


def test_a_peer_that_met_only_a_wrong_one_says_how_it_differed():
    with pytest.raises(potluck.Error, match=r"no neighbour after 1 s without .*peer-2 \(bits is 8 there"):
        Scripted("ring", 3, steps=5, wait=1).start(0).start(2, bits=8).finish()


def test_peers_compare_what_they_are_told_must_match():
    def pair(vocabulary):
        run = Scripted("ring", 2, steps=2).start(0, must_match={"tokenizer": {"a": 0, "b": 1}})
        return run.start(1, must_match={"tokenizer": vocabulary}).finish()

    assert not pair({"b": 1, "a": 0})[0].absent
    with pytest.raises(potluck.Error, match="in the digests, tokenizer is"):
        pair({"a": 1, "b": 0})


def test_a_layers_setting_that_only_one_release_of_torch_has_is_no_difference():
    older, newer = Point(), Point()
    older.act, newer.act = torch.nn.ReLU(), torch.nn.ReLU()
    newer.act.novelty = 1
    assert not Scripted("ring", 2, steps=2).start(0, model=older).start(1, model=newer).finish()[0].absent
