import itertools
import random

import pytest

from potluck.training.parallel.balance import Audition, Balance, quickest_split
from potluck.training.parallel.layout import WorkerLayout, assign_owners, plan_buckets

TWO = WorkerLayout(("cpu", "cpu"))


def simulate(balance, seconds, steps, batch_size=32):
    history = []
    for _ in range(steps):
        history.append(balance.divide(batch_size))
        balance.observe(
            history[-1], [seconds(rank, part) if part else 0 for rank, part in enumerate(history[-1])]
        )
    return history


def test_no_split_is_quicker_than_the_quickest():
    draw = random.Random(0)
    for _ in range(100):
        count, costs = draw.randint(1, 9), [10 ** draw.uniform(-1, 1) for _ in range(3)]
        splits = [parts for parts in itertools.product(range(count + 1), repeat=3) if sum(parts) == count]
        times = {parts: max(n * cost for n, cost in zip(parts, costs, strict=True)) for parts in splits}
        assert times[tuple(quickest_split(count, costs))] == min(times.values())


def test_samples_move_as_speeds_change():
    balance = Balance(TWO, 32)
    assert simulate(balance, lambda rank, n: n * (0.01, 0.03)[rank], 5)[-1] == [24, 8]
    assert simulate(balance, lambda rank, n: n * (0.03, 0.01)[rank], 5)[-1] == [8, 24]


def test_a_hiccup_or_a_trifle_moves_nothing():
    balance = Balance(TWO, 32)
    simulate(balance, lambda rank, n: n * 0.01, 6)
    simulate(balance, lambda rank, n: n * (0.01, 1.0)[rank], 1)
    assert simulate(balance, lambda rank, n: n * 0.01, 5) == [[16, 16]] * 5
    assert simulate(Balance(TWO, 32), lambda rank, n: (2e-4, 6e-4)[rank], 20)[-1] == [16, 16]


def test_a_hopeless_worker_idles_is_probed_rarely_and_comes_back():
    balance = Balance(TWO, 32)
    history = simulate(balance, lambda rank, n: n * (0.01, 1.0)[rank], 400)[3:]
    assert 1 <= sum(parts[1] for parts in history) <= 3
    assert simulate(balance, lambda rank, n: n * 0.01, 200)[-1] == [16, 16]


def test_explicit_shares_never_move():
    balance = Balance(WorkerLayout(("cpu", "cpu"), (3, 1)), 32)
    assert simulate(balance, lambda rank, n: n * (1.0, 0.01)[rank], 9) == [[24, 8]] * 9
    assert balance.divide(4) == [3, 1]


@pytest.mark.parametrize(
    ("costs", "sync", "steps_left", "left_out"),
    [
        ((0.01, 0.01), 0.01, 1000, {}),
        ((0.01, 0.01), 0.5, 1000, {1: "a step takes 660.0 ms, but 320.0 on cuda:0 alone"}),
        ((0.01, 0.01), 0.5, 3, {}),
        ((0.01, 0.01, 1.0), 0.01, 1000, {2: "one sample takes it 1000.0 ms, and a step the others 160.0"}),
    ],
)
def test_auto_leaves_out_only_what_slows_the_run(costs, sync, steps_left, left_out):
    devices = [f"cuda:{rank}" for rank in range(len(costs))]
    balance = Balance(WorkerLayout(tuple(devices)), 32)
    audition = Audition(balance, can_try_alone=True)
    while not audition.over:
        parts = (audition if audition.trying_alone else balance).divide(32)
        computing = [part * cost for part, cost in zip(parts, costs, strict=True)]
        if not audition.trying_alone:
            balance.observe(parts, computing)
        audition.observe(max(computing) + sync, computing, [0.0] * len(costs))
    assert audition.verdict(devices, steps_left) == left_out


def test_owners_are_even_and_buckets_hold_each_tensor_once():
    draw = random.Random(0)
    for _ in range(50):
        sizes = [int(10 ** draw.uniform(0, 3)) for _ in range(draw.randint(1, 30))]
        owners = assign_owners(sizes, [1, 0, 1, 1])
        loads = [
            sum(size for size, owner in zip(sizes, owners, strict=True) if owner == r) for r in (0, 2, 3)
        ]
        assert sum(loads) == sum(sizes) and max(loads) - min(loads) <= max(sizes)
        buckets = plan_buckets(sizes, owners, 100)
        assert sorted(itertools.chain(*buckets)) == list(range(len(sizes)))
        assert all(len({owners[index] for index in bucket}) == 1 for bucket in buckets)


def test_nccl_serves_only_distinct_gpus_and_cpu_workers_divide_the_cores():
    layouts = [("cuda:0", "cuda:1"), ("cuda:0", "cuda:0"), ("cuda:0", "cpu")]
    assert [WorkerLayout(devices).distinct_gpus for devices in layouts] == [True, False, False]
    assert [WorkerLayout(devices).threads(8) for devices in layouts] == [[4, 4], [4, 4], [1, 7]]
    assert WorkerLayout(("cpu",) * 3).threads(2) == [1, 1, 1]


def test_the_time_to_prepare_a_new_size_does_not_count_against_a_vulkan_device():
    balance, prepared = Balance(WorkerLayout(("vulkan:0", "cuda:0")), 32), set()
    for step in range(12):
        parts = balance.divide(32 - step * (step < 6))
        balance.observe(parts, [0.01 * parts[0] + 5 * (parts[0] not in prepared), 0.03 * parts[1]])
        prepared.add(parts[0])
        assert balance.parts[0] >= 16
    assert balance.parts == [24, 8]
