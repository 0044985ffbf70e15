import copy
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from peers.problems import QUIET, SIZE, Point, blobs, bowl, bowl_loss, classify, error, network, sgd
from torch import nn

import potluck
from potluck import peers
from potluck.peers.algorithm import codecs, kernels

BOWLS = [bowl(peer) for peer in range(4)]
BLOBS = [blobs(label) for label in range(4)]
LEARN = {"batch_size": 8, "verbose": False, "devices": "cpu"}


def on_bowls(data=BOWLS, model=Point, **options):
    return peers.simulate(model, data, bowl_loss, **QUIET | {"optimizer": sgd(0.2)} | options)


def textbook(weights, steps, lr, algorithm, adapt_first):
    """The recursion on whole matrices. Returns every peer's loss before each step, and the last mean."""
    curvature, centre = (torch.stack(part) for part in zip(*(data[0] for data in BOWLS), strict=True))
    x, losses = torch.zeros(4, SIZE, dtype=torch.float64), []
    y = gradient = curvature * (x - centre)
    for _ in range(steps):
        losses.append((curvature * (x - centre) ** 2).sum(1) / 2)
        x = weights @ (x - lr * y) if adapt_first else weights @ x - lr * y
        old, gradient = gradient, curvature * (x - centre)
        y = weights @ y + gradient - old if algorithm == "tracking" else gradient
    return torch.stack(losses, 1), x.mean(0)


@pytest.mark.parametrize("algorithm", ["tracking", "dgd"])
@pytest.mark.parametrize("topology", ["ring", "star"])
@pytest.mark.parametrize("options", [{}, {"adapt_first": True}])
def test_unquantised_sgd_is_the_textbook_recursion(algorithm, topology, options):
    results = on_bowls(
        topology=topology, steps=25, bits=None, algorithm=algorithm, optimizer=sgd(0.1), **options
    )
    losses, mean = textbook(peers.topology(topology, 4).weights, 25, 0.1, algorithm, bool(options))
    assert (torch.tensor([r.loss_history for r in results], dtype=torch.float64) - losses).abs().max() < 1e-12
    assert (results[0].model.x - mean).abs().max() < 1e-14


@pytest.mark.parametrize(
    "options", [{"bits": np.int64(8)}, {"adapt_first": False, "optimizer": sgd(0.12)}, {"local_steps": 2}]
)
def test_tracking_reaches_the_pooled_optimum(options):
    assert error(on_bowls(steps=251, **options)[0], range(4)) < 1e-9


@pytest.mark.parametrize(
    "options", [{}, {"bits": None}, {"bits": 8, "local_steps": 2, "weighting": "samples"}]
)
def test_the_kernels_and_torch_train_alike_in_any_number_of_slices(options, monkeypatch):
    def weights():
        data = [blobs(0, 10), blobs(1), blobs(2)]
        return peers.simulate(network, data, classify, steps=6, lr=0.01, **LEARN | options)[0].params

    whole = weights()
    monkeypatch.setattr(codecs, "SLICE", codecs.BLOCK)
    monkeypatch.setattr(kernels, "_SHARE", codecs.BLOCK)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(weights(), whole, rtol=0, atol=0)
    monkeypatch.setattr(kernels, "serve", lambda dtype, device: False)
    torch.testing.assert_close(weights(), whole, rtol=0, atol=0)


def test_gradient_descent_stops_short_of_the_optimum():
    result = on_bowls(steps=100, algorithm="dgd")[0]
    assert error(result, range(4)) > 0.01 and result.eval_history[-1].metrics["distance"] > 0.1


def test_consensus_averages_the_weights_that_the_peers_bring():
    results = on_bowls(
        model=[Point(start) for start in (1.0, 2.0, 3.0, 10.0)], steps=40, algorithm="consensus"
    )
    assert (results[0].model.x - 4).abs().max() < 1e-12
    assert results[0].eval_history[-1].metrics["distance"] < 1e-9


def test_weighting_by_samples_reaches_the_optimum_of_the_pooled_samples():
    counts = [1, 2, 3, 6]
    data = [bowl(peer, count) for peer, count in enumerate(counts)]
    assert error(on_bowls(data, steps=200, weighting="samples")[0], range(4), counts) < 1e-9


def test_one_peer_alone_is_potluck_train():
    options = LEARN | {"steps": 12, "optimizer": sgd(0.1, momentum=0.9), "max_norm": 0.5, "seed": 3}
    model = network(dropout=0)
    [alone], plain = (
        peers.simulate(model, BLOBS[:1], classify, **options),
        potluck.train(model, BLOBS[0], classify, **options),
    )
    assert alone.loss_history == plain.loss_history and alone.bytes_sent == 0
    assert all(torch.equal(alone.params[name], value) for name, value in plain.params.items())


def test_micro_batches_of_a_counted_loss_make_the_same_update():
    def counted(model, batch):
        keep = batch[0][:, 7] > -0.3
        return nn.functional.cross_entropy(model(batch[0])[keep], batch[1][keep], reduction="sum"), keep.sum()

    options = LEARN | {"steps": 6, "optimizer": sgd(0.1), "bits": None}
    whole, cut = (
        peers.simulate(lambda: nn.Linear(8, 4), BLOBS, counted, micro_batch_size=size, **options)[0]
        for size in (None, 3)
    )
    torch.testing.assert_close(cut.params, whole.params)


@pytest.mark.parametrize("optimizer", [sgd(2.0), lambda parameters: torch.optim.SparseAdam(parameters, 0.1)])
def test_sparse_gradients_reach_rows_that_only_another_peer_uses(optimizer):
    def loss(model, rows):
        return (model(rows) - rows[:, None]).square().mean()

    options = QUIET | {"steps": 170, "optimizer": optimizer}
    results = peers.simulate(lambda: nn.Embedding(3, 8, sparse=True), [[0], [1], [2]], loss, **options)
    assert (results[0].model.weight - torch.arange(3)[:, None]).abs().max() < 0.05


def build(dtype):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4))
    model[0].to(dtype), model[3].to(dtype)
    return model


CASES = {
    "AdamW4bit": (torch.float32, {"lr": 0.03}),
    "Adam, clipped": (torch.float32, {"optimizer": lambda p: torch.optim.Adam(p, 0.03), "max_norm": 1}),
    "bf16 weights": (torch.bfloat16, {"optimizer": sgd(0.3)}),
    "bf16 on the wire": (torch.bfloat16, {"optimizer": sgd(0.15), "bits": None}),
    "autocast": (torch.float32, {"optimizer": sgd(0.3), "precision": "bf16"}),
}


def assert_learns_every_class(case, device):
    dtype, options = CASES[case]
    options = LEARN | options | {"devices": device}
    results = peers.simulate(lambda: build(dtype), BLOBS, classify, steps=50, eval_every=50, **options)
    for result, data in zip(results, BLOBS[::-1], strict=True):  # Each on a class that it never saw.
        inputs, labels = data.tensors
        assert (result.model(inputs.to(dtype)).argmax(1) == labels).float().mean() > 0.9
        torch.testing.assert_close(result.params, results[0].params, rtol=0, atol=0)
        assert all(p.is_cpu and p.dtype == dtype for p in result.model.parameters())


@pytest.mark.parametrize("case", CASES)
def test_peers_learn_classes_that_they_never_saw(case):
    assert_learns_every_class(case, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_peers_on_a_gpu_and_a_cpu_learn_together(case):
    assert_learns_every_class(case, "cuda:0,cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8, None])
def test_gpu_and_cpu_peers_keep_the_tracker_exact(bits, tmp_path):
    options = {"devices": "cuda:0,cpu", "bits": bits, "optimizer": sgd(0.12), "checkpoint_dir": tmp_path}
    on_bowls(steps=5, **options)
    assert error(on_bowls(steps=260, **options)[0], range(4)) < 1e-9


def test_batchnorm_statistics_are_averaged_and_the_callers_state_is_untouched():
    model = network()
    before, randomness = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    first, second = (peers.simulate(model, BLOBS, classify, steps=4, lr=0.0, **LEARN) for _ in range(2))
    alone = [peers.simulate(model, [data], classify, steps=4, lr=0.0, **LEARN)[0] for data in BLOBS]
    mean = torch.stack([result.model[1].running_mean for result in alone]).mean(0)
    for result, again in zip(first, second, strict=True):
        torch.testing.assert_close(result.model.state_dict(), first[0].model.state_dict(), rtol=0, atol=0)
        assert result.loss_history == again.loss_history and not result.model.training
    torch.testing.assert_close(first[0].model[1].running_mean, mean, rtol=0, atol=0.02)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), randomness)


def test_each_peer_has_its_own_dropout():
    results = peers.simulate(network(0.5), BLOBS[:1] * 2, classify, steps=1, **LEARN)
    assert results[0].loss_history != results[1].loss_history


def test_all_start_from_the_first_peers_weights():
    results = on_bowls(model=[Point(float(peer)) for peer in (5, 6, 7, 8)], steps=1)
    assert [r.loss_history[0] for r in results] == [
        bowl_loss(Point(5.0), data.tensors).item() for data in BOWLS
    ]


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, a bias that only class 0 uses, and one that none does."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(8, 5000), nn.Linear(5000, 4)).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 4))
        self.rare, self.unused = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.ones(4))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))


def adapted_loss(model, batch):
    logits = model.frozen(batch[0]) + model.adapter(batch[0])
    return nn.functional.cross_entropy(logits + model.rare if batch[1][0] == 0 else logits, batch[1])


def test_frozen_weights_are_never_sent_and_unused_ones_never_move():
    model = Adapted()
    results = peers.simulate(
        model, BLOBS, adapted_loss, steps=10, optimizer=sgd(0.1, weight_decay=0.1), **LEARN
    )
    for result in results:
        assert result.bytes_sent < 8000 < model.frozen[0].weight.nbytes
        assert torch.equal(result.model.frozen[0].weight, model.frozen[0].weight)
        assert result.model.rare[0] > 0.01
        assert (result.model.unused - 1).abs().max() < 1e-6


def test_peers_with_different_frozen_weights_are_refused():
    with pytest.raises(potluck.Error, match="frozen weights"):
        peers.simulate([Adapted(), Adapted()], BLOBS[:2], adapted_loss, steps=1, **LEARN)


def gpt2(**changes):
    import transformers

    sizes = {"vocab_size": 8, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | changes))


def together(*models):
    def loss(model, batch):
        return sum(parameter.square().sum() for parameter in model.parameters())

    return peers.simulate(models, [[0]] * len(models), loss, steps=1, **QUIET)


def calling(forward):
    return type("Net", (nn.Linear,), {"forward": forward})(2, 2)


@pytest.mark.parametrize(
    ("make", "usual", "odd", "named"),
    [
        (lambda kind: nn.Sequential(nn.Linear(2, 2), kind()), nn.ReLU, nn.Tanh, "1 is (Tanh|ReLU) there"),
        (lambda slope: nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(slope)), 0.1, 0.2, "1.negative_slope"),
        (lambda name: nn.TransformerEncoderLayer(4, 2, 4, activation=name), "relu", "gelu", "activation is"),
        (lambda heads: nn.MultiheadAttention(4, heads), 1, 2, "num_heads"),
        (lambda heads: gpt2(n_head=heads), 1, 2, "config.n_head"),
        (calling, lambda _, x: x.relu(), lambda _, x: nn.functional.gelu(x), "activations is"),
    ],
)
def test_peers_whose_tensors_are_alike_but_whose_layers_differ_are_refused(make, usual, odd, named):
    with pytest.raises(potluck.Error, match=named):
        together(make(usual), make(usual), make(odd))


def test_dropout_and_where_a_model_came_from_are_each_peers_own():
    other = gpt2(resid_pdrop=0.3, use_cache=False)
    other.config.name_or_path = "elsewhere"
    assert not together(gpt2(), other)[0].absent


def stability_cases():
    """Each size, topology and ratio of gradients to weights, in pairs with each of the others."""
    both_sides = [(i, j) for i in range(3) for j in range(3, 6)]  # Its mixing overshoots the most.
    graphs = [("ring", 4), ("star", 4), ("complete", 3), ("exponential", 5), (both_sides, 6)]
    for i, size in enumerate((1, 30, 64, 65, 200)):
        for j, ratio in enumerate((1e-6, 1e-3, 1, 1e3, 1e6)):
            yield size, *graphs[(i + j) % 5], ratio, 8 if (i + 2 * j) % 5 == 4 else 4


@pytest.mark.parametrize(("size", "topology", "count", "ratio", "bits"), [*stability_cases()])
@pytest.mark.slow
def test_quantised_peers_follow_exact_ones_at_any_scale_of_gradients(size, topology, count, ratio, bits):
    generator = torch.Generator().manual_seed(size)
    data = [[3 * torch.randn(size, generator=generator)] for _ in range(count)]
    model = nn.Linear(size, 1, bias=False)
    nn.init.normal_(model.weight, generator=generator)

    def distances(rate, bits):
        """Of each peer from its own centre, at each step. The final average would hide their swings."""
        results = peers.simulate(
            model,
            data,
            lambda model, centre: ratio * (model.weight - centre).square().mean() * size / 2,
            **QUIET | {"topology": topology, "steps": 25, "bits": bits, "adapt_first": True},
            optimizer=sgd(rate / ratio),
        )
        return (torch.tensor([result.loss_history for result in results]) * 2 / ratio / size).sqrt()

    still = distances(0, bits)
    assert torch.equal(still, still[:, :1].expand_as(still))
    assert (distances(0.05, bits) - distances(0.05, None)).abs().max() < 0.05


def test_four_bits_send_a_seventh_and_local_steps_divide_that():
    def sent(**options):
        records = []
        model = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 4))
        peers.simulate(model, BLOBS, classify, steps=9, on_step=records.append, **LEARN, **options)
        by_step = {record.step: record.bytes_sent for record in records if record.peer == "peer-0"}
        return by_step[8] - by_step[4]

    plain = sent(bits=None)
    assert plain == 4 * 2 * (28 + 2 * 4 * 13316)
    assert 7 < plain / sent() < 8 and 3.7 < plain / sent(bits=8) < 4 and sent() == 4 * sent(local_steps=4)


def test_records_run_from_step_0_through_each_epoch_and_are_saved(tmp_path):
    steps, sets = [], {"validation": BLOBS[1], "test": BLOBS[2]}
    options = LEARN | {"eval_data": sets, "checkpoint_dir": tmp_path, "lr": 0.01}
    first = peers.simulate(network, BLOBS, classify, steps=7, on_step=steps.append, **options)[0]
    records = first.eval_history
    assert [record.step for record in records] == [0, 3, 6, 7]
    assert [record.seconds for record in records] == sorted({record.seconds for record in records})
    assert list(records[-1].metrics) == ["validation", "test", "train", "distance", "bytes_sent"]
    for name, data in (sets | {"train": BLOBS[0]}).items():
        assert records[-1].metrics[name] == pytest.approx(
            classify(first.model, data.tensors).item(), rel=1e-5
        )
    assert [(part.device, part.samples) for part in first.devices] == [("cpu", 7 * 8)]
    assert records[-1].loss == records[-1].metrics["validation"]
    assert records[0].metrics["distance"] == 0 < records[1].metrics["distance"]
    assert records[-1].metrics["bytes_sent"] == first.bytes_sent
    assert [step.evaluation for step in steps if step.peer == "peer-0" and step.evaluation] == records[1:]

    again = peers.simulate(network, BLOBS, classify, steps=7, **options)[0]
    assert again.eval_history == records and again.bytes_sent == first.bytes_sent and not again.stopped
    more = peers.simulate(network, BLOBS, classify, steps=12, eval_every=5, **options)[0]
    assert more.resumed_from == 7 and more.loss_history[:7] == first.loss_history
    assert [record.step for record in more.eval_history] == [0, 3, 6, 7, 10, 12]
    with pytest.raises(potluck.Error, match="past steps=3"):
        peers.simulate(network, BLOBS, classify, steps=3, **options)


def test_eval_samples_limits_the_training_loss_to_an_even_spread():
    data = list(torch.arange(100.0))
    options = QUIET | {"steps": 1, "eval_samples": 4, "lr": 0.0}
    [result] = peers.simulate(Point, [data], lambda model, batch: model.x.sum() + batch.mean(), **options)
    assert result.eval_history[0].metrics["train"] == (0 + 25 + 50 + 75) / 4


def test_a_stop_does_not_wait_for_a_long_evaluation(tmp_path):
    stop, evaluated = threading.Event(), []

    def loss(model, batch):
        if not model.training and model.x.any():
            evaluated.append(stop.set())
        return bowl_loss(model, batch)

    options = QUIET | {"steps": 9, "eval_every": 3, "stop": stop, "checkpoint_dir": tmp_path}
    [result] = peers.simulate(Point, [bowl(0, 50)], loss, **options)
    assert result.stopped and len(evaluated) == 1 and [r.step for r in result.eval_history] == [0]
    assert (tmp_path / "peer-0/step-00000003").is_dir()


@pytest.mark.parametrize("how", ["stop", signal.SIGINT, signal.SIGTERM])
def test_a_stopped_simulation_saves_and_resumes(how, tmp_path):
    stop = threading.Event()

    def on_step(record):
        if (record.step, record.peer) == (5, "peer-0"):
            stop.set() if how == "stop" else os.kill(os.getpid(), how)

    try:
        results = on_bowls(steps=160, checkpoint_dir=tmp_path, on_step=on_step, stop=stop)
        assert how != signal.SIGINT
    except KeyboardInterrupt as interrupt:
        results = interrupt.result
    assert all(result.stopped and len(result.loss_history) in (5, 6) for result in results)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    resumed = on_bowls(steps=160, checkpoint_dir=tmp_path)
    assert [r.resumed_from for r in resumed] == [len(r.loss_history) for r in results]
    assert error(resumed[0], range(4)) < 1e-9


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_resumes(tmp_path, version):
    shutil.copytree(Path(__file__).parent / f"stored/checkpoints-v{version}", tmp_path, dirs_exist_ok=True)
    results = on_bowls(BOWLS[:2], steps=150, checkpoint_dir=tmp_path)
    assert results[0].resumed_from == 3 and error(results[0], range(2)) < 1e-9


def test_a_diverging_peer_raises_before_it_sends_a_non_finite_value(caplog):
    def infinite_gradient(model, batch):
        return model.x.abs().sqrt().sum()

    with pytest.raises(potluck.Error, match="update at step 1 is not finite"):
        peers.simulate(Point, BOWLS, infinite_gradient, steps=3, optimizer=sgd(0.1), **QUIET)
    assert "non-finite" not in caplog.text


@pytest.mark.parametrize(
    ("options", "kind", "reason"),
    [
        ({"steps": None, "epochs": 2}, ValueError, "not epochs="),
        ({"bits": 3}, ValueError, "bits must be 4, 8"),
        ({"algorithm": "gossip"}, ValueError, "tracking, dgd, consensus"),
        ({"local_steps": 0}, ValueError, "local_steps must be 1 or more"),
        ({"weighting": "size"}, ValueError, "weighting must be"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"shares": [1, 2]}, ValueError, "a peer trains on one"),
        ({"stepz": 1}, TypeError, "no option stepz="),
        ({"eval_data": {"distance": BOWLS[0]}}, ValueError, "another name"),
        ({"eval_every": 0}, ValueError, "eval_every"),
        ({"topology": [(0, 1), (2, 3)]}, ValueError, "disconnected"),
        ({"data": BOWLS[0]}, TypeError, "one data set for each peer"),
        ({"data": [BOWLS[0], []]}, ValueError, "empty"),
        ({"must_match": {"tokenizer": object()}}, TypeError, "what JSON can hold"),
        ({"eval_samples": 0}, ValueError, "eval_samples must be 1 or more"),
        ({"on_step": 3}, TypeError, "on_step must be a function"),
        ({"devices": "cuda:99"}, potluck.Error, "cuda:99 was asked for"),
    ],
)
def test_a_wrong_option_is_refused_with_the_remedy(options, kind, reason):
    with pytest.raises(kind, match=reason):
        on_bowls(**{"steps": 2} | options)


def test_a_simulation_needs_neither_grpc_nor_cryptography():
    program = """
import sys
sys.modules["grpc"] = sys.modules["cryptography"] = None
import torch, potluck
from potluck import peers
from potluck.peers.site.keys import keygen
peers.simulate(torch.nn.Linear(1, 1), [[0], [1]], lambda net, _: net.bias.sum(), steps=1, devices="cpu")
try:
    keygen("a", "a:1", "never-written.key")
except potluck.Error as error:
    print(error)
"""
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "peer-0 sent" in output and "pip install 'potluck[peers]'" in output
