"""What once made the layout change the answer, and the checks that catch what is left."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from backends.vulkan.conftest import driver  # noqa: F401
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate
from training import families
from training import toy_models as toy
from training.thread_workers import train_in_threads

import potluck
from potluck.training.labels import LabelLoss
from potluck.training.models import own_model
from potluck.training.parallel.loss_check import sample_loss
from potluck.training.settings import Settings
from potluck.training.task import TrainingTask

OPTIONS = {"batch_size": 4, "steps": 2, "optimizer": toy.sgd}


def train(model, data, loss_fn=None, devices="cpu", **options):
    options = OPTIONS | options
    return potluck.train(model, data, loss_fn, devices=devices, shuffle=False, verbose=False, **options)


def own_loss(model, batch):
    return model(**batch).loss


def experts():
    return families.build("CausalLM/mixtral", output_router_logits=True, router_aux_loss_coef=1.0)


@pytest.mark.slow
def test_a_used_mixture_of_experts_keeps_its_balancing_loss_in_a_worker():
    model, data = experts()
    data = data[:1] * 4  # Equal samples, so that dividing them leaves the balancing loss as it is.
    expected = toy.plain_loop(model, data, own_loss, **OPTIONS)
    assert model(**default_collate(data)).aux_loss > 1  # The call leaves transformers' hooks on the model.
    result = train(model, data, devices="cpu,cpu")
    toy.assert_same(result.model, result.loss_history, expected, 1e-5)


@pytest.mark.slow
def test_a_model_that_is_another_in_a_worker_is_refused(monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.relu())
    with pytest.raises(potluck.Error, match=r"in a worker\. Workers import modules afresh"):
        train(toy.mlp(), toy.points(), toy.squared_error, "cpu,cpu")


def test_a_loss_that_mixes_samples_is_refused_and_the_advice_works():
    model, data = experts()
    with pytest.raises(potluck.Error, match=r"Dividing a batch changes its loss.*balancing loss"):
        train(model, data, micro_batch_size=2)
    with pytest.raises(potluck.Error, match="Dividing a batch changes its loss"):
        train_in_threads(model, data, None, [1, 1], **OPTIONS)
    train(model, data)
    with pytest.warns(UserWarning, match="not a mean over samples"):
        train(model, data, own_loss, micro_batch_size=2)


def test_the_checks_leave_a_model_that_rescales_its_weights_in_eval_mode_as_it_was():
    model, data = families.build("CausalLM/rwkv", rescale_every=1, attention_hidden_size=32)
    task = TrainingTask(own_model(model, 0), data, LabelLoss(), Settings(steps=1), None)
    sample_loss(task)
    torch.testing.assert_close(task.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_model_that_rescales_its_weights_in_eval_mode_resumes_after_an_evaluation(tmp_path):
    model, data = families.build("CausalLM/rwkv", rescale_every=1, attention_hidden_size=32)
    expected = toy.plain_loop(model, data, own_loss, **OPTIONS)
    model.eval()(**default_collate(data))  # The caller's own use leaves the weights divided.
    for steps in (1, 2):
        result = train(model, data, steps=steps, eval_data=data[:4], checkpoint_dir=tmp_path)
    toy.assert_same(result.model, result.loss_history, expected, 1e-4)
    held_out = own_loss(expected[0], default_collate(data[:4])).item()
    assert result.eval_history[-1].loss == pytest.approx(held_out, rel=1e-3)


def test_a_model_that_keeps_the_activations_of_an_earlier_call_trains():
    model = toy.mlp()
    expected, output = (
        toy.plain_loop(model, toy.points(), toy.squared_error, **OPTIONS),
        model(toy.points()[0][0]),
    )
    model.kept = {"outputs": [output]}, SimpleNamespace(last=output * 2, owner=model)
    result = train(model, toy.points(), toy.squared_error)
    toy.assert_same(result.model, result.loss_history, expected)


def test_a_wrong_count_is_refused():
    with pytest.raises(potluck.Error, match="count is not what it is a mean over"):
        train(toy.mlp(), toy.points(), lambda *call: (toy.squared_error(*call), 1), micro_batch_size=2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("noise", ["dropout", "loss_fn", "collate_fn"])
def test_noise_is_no_reason_to_refuse(noise, counted):
    def noisy(batch):
        return batch[0] + torch.randn_like(batch[0]), batch[1]

    def loss_fn(model, batch):
        mean = toy.squared_error(model, noisy(batch) if noise == "loss_fn" else batch)
        return (mean * len(batch[0]), len(batch[0])) if counted else mean

    model = nn.Sequential(nn.Dropout(0.5 * (noise == "dropout")), toy.mlp())
    collate_fn = (lambda samples: noisy(default_collate(samples))) if noise == "collate_fn" else None
    assert (
        len(train(model, toy.points(), loss_fn, micro_batch_size=2, collate_fn=collate_fn).loss_history) == 2
    )


def test_rounding_under_the_losss_own_autocast_is_no_reason_to_refuse():
    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(batch[0]) * (1 + 2**-7 * (len(batch[0]) == 1))  # as another kernel might round
        return (output.float() - batch[1]).square().sum(), len(output)

    model, data = toy.mlp(dtype=torch.float32), toy.points(dtype=torch.float32)
    assert len(train(model, data, loss_fn, micro_batch_size=2).loss_history) == 2


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_ctc_loss_adds_up_as_its_configuration_says(reduction):
    model, data = families.build("CTC/wav2vec2", ctc_loss_reduction=reduction)
    options = OPTIONS | {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=1e-3)}
    trained, outcome, _ = train_in_threads(
        model, data, None, [3, 0, 1], micro_batch_size=2, eval_data=data[:4], **options
    )
    expected, losses = toy.plain_loop(model, data, own_loss, **options)
    assert outcome.progress.losses == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(trained.state_dict(), expected.state_dict())
    held_out = own_loss(expected, default_collate(data[:4])).item()
    assert outcome.progress.evaluations[0].loss == pytest.approx(held_out, rel=1e-5)


@pytest.mark.parametrize("shifted", [False, True])
def test_a_mean_over_labels_is_found_without_cross_entropy(shifted):
    def fused(logits, labels, **_):
        logits, labels = (logits[:, :-1], labels[:, 1:]) if shifted else (logits, labels)
        return F.nll_loss(logits.log_softmax(-1).flatten(0, 1), labels.flatten())

    model, data = families.build("CausalLM/llama")
    model.loss_function = fused
    result = train(model, data, micro_batch_size=1)
    toy.assert_same(result.model, result.loss_history, toy.plain_loop(model, data, own_loss, **OPTIONS), 1e-5)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.trained, self.frozen = nn.Embedding(16, 4, max_norm=1.0), nn.Embedding(16, 4, max_norm=0.5)
        self.frozen.requires_grad_(False)
        self.bare = nn.Parameter(torch.randn(16, 4))

    def forward(self, rows):
        return self.trained(rows) * self.frozen(rows) + F.embedding(rows, self.bare, max_norm=1.0)


def squares(model, batch):
    return model(batch).square().mean()


@pytest.mark.filterwarnings("error", "ignore:.* runs on the host")
@pytest.mark.parametrize("last", ["cpu", pytest.param("vulkan:0", marks=pytest.mark.slow)])
def test_rows_that_a_forward_pass_shrinks_are_shrunk_on_every_worker(last, request):
    if last != "cpu":
        request.getfixturevalue("driver")
    model, data = toy.seeded(Lookup, torch.float32), list(torch.arange(16))
    trained, outcome, _ = train_in_threads(
        model, data, squares, [1, 0, 1], ["cpu", "cpu", last], eval_data=data[10:], **OPTIONS
    )
    expected, losses = toy.plain_loop(model, data, squares, **OPTIONS)
    expected(torch.arange(10, 16))
    toy.assert_same(trained, outcome.progress.losses, (expected, losses), 1e-5)


class WritesThroughData(nn.Module):
    """From its second call on it shrinks the rows that it reads, and it counts its calls in a buffer."""

    def __init__(self, assigns):
        super().__init__()
        self.table, self.assigns = nn.Parameter(torch.randn(16, 1 << 14)), assigns
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, rows):
        if self.calls and self.assigns:
            self.table.data = self.table.data.index_copy(0, rows, self.table.data[rows] / 2)
        elif self.calls:
            self.table.data[rows] /= 2
        self.calls.data += 1
        return self.table[rows]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("assigns", [False, True])
def test_writes_through_data_reach_every_worker(assigns):
    model, data = toy.seeded(lambda: WritesThroughData(assigns)), list(torch.arange(16))
    trained, outcome, _ = train_in_threads(model, data, squares, [1, 0, 1], **OPTIONS)
    toy.assert_same(trained, outcome.progress.losses, toy.plain_loop(model, data, squares, **OPTIONS))
    assert "data" not in vars(torch.Tensor)


def test_workers_that_write_different_values_to_a_weight_agree_and_warn():
    def loss_fn(model, batch):
        if model.training:
            with torch.no_grad():
                model[0].bias.add_(batch[0].mean())
        return toy.squared_error(model, batch)

    with pytest.warns(UserWarning, match=r"writes to 0\.bias, and the workers wrote different values"):
        train_in_threads(toy.mlp(), toy.points(), loss_fn, [1, 1], **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["lora", "prompt-tuning", "head", "head on a frozen base"])
def test_a_loaded_model_inside_another_trains_in_training_mode(wrapper):
    import peft

    base, data = families.build("CausalLM/llama")
    base.eval().requires_grad_("frozen" not in wrapper)  # from_pretrained gives eval mode
    modes = set()
    base.model.layers[0].register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
    if wrapper in families.METHODS:
        kind, options = families.METHODS[wrapper]
        train(
            peft.get_peft_model(base, getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", **options)), data
        )
    else:
        model = nn.ModuleList([base, nn.Linear(64, 1)])
        train(model, data, lambda model, batch: model[1](model[0](batch["input_ids"]).logits).mean())
    assert (True in modes) == ("frozen" not in wrapper)
    assert not base.training


def penalty(model, batch):
    inputs = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return slope.square().mean()


@pytest.mark.filterwarnings("error", "ignore:.* runs on the host")
@pytest.mark.parametrize("device", ["cpu", pytest.param("vulkan:0", marks=pytest.mark.slow)])
def test_a_gradient_penalty_is_evaluated(device, request):
    if device != "cpu":
        request.getfixturevalue("driver")
    model, data = toy.mlp(dtype=torch.float32), toy.points(4, torch.float32)
    result = train(model, data, penalty, device, eval_data=data)
    assert result.eval_history[0].loss == pytest.approx(penalty(result.model, data.tensors).item(), rel=1e-4)


@pytest.mark.parametrize("task", ["CausalLM/gpt2", "SequenceClassification/llama"])
def test_a_tokenizers_lists_train_as_padded_tensors_do(task):
    model, padded = families.build(task)
    lists = [
        transformers.BatchEncoding(
            {
                key: (value[sample["attention_mask"] == 1] if value.dim() else value).tolist()
                for key, value in sample.items()
                if key != "attention_mask"
            }
        )
        for sample in padded
    ]
    result = train(model, lists, micro_batch_size=3, eval_data=lists)
    toy.assert_same(
        result.model, result.loss_history, toy.plain_loop(model, padded, own_loss, **OPTIONS), 1e-5
    )


def test_samples_that_cannot_be_padded_name_collate_fn():
    model, data = families.build("CTC/wav2vec2")
    data[1]["input_values"] = data[1]["input_values"][:150].tolist()
    with pytest.raises(ValueError, match=r"input_values differ in shape\. Give a collate_fn"):
        train(model, data)
