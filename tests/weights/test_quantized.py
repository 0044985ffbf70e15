"""A model whose weights are in blocks means what the same model means with them unpacked."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from inference.tiny_models import assert_same, eager, llama, text
from weights.random_blocks import random_blocks, with_random_blocks

import potluck
from potluck.weights.quantized import QuantizedTensor

MIXED = ["Q4_0", "Q8_0", "Q5_1", "IQ4_NL"]


def small(kind):
    torch.manual_seed(0)
    if kind == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=211, n_embd=64, n_layer=2, n_head=2, eos_token_id=2, bos_token_id=1
        )
        return with_random_blocks(transformers.GPT2LMHeadModel(config).eval(), MIXED)
    experts = {"num_local_experts": 4} if kind == "mixtral" else {}
    return with_random_blocks(llama(8, 4, kind=kind, **experts), MIXED)


def blocks_bytes(model):
    return sum(p.blocks.nbytes if isinstance(p, QuantizedTensor) else p.nbytes for p in model.parameters())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_eager_results_and_the_gradients_of_inputs_are_the_unpacked_models(kind):
    results = []
    for model in small(kind):
        x = model.get_input_embeddings()(text()["input_ids"]).detach().requires_grad_()
        logits = model(inputs_embeds=x).logits
        with torch.inference_mode():
            again = model(text()["input_ids"]).logits
        results.append([logits.detach(), again, *torch.autograd.grad(logits.square().sum(), x)])
    assert_same(*results)


def test_autograd_keeps_no_unpacked_weight():
    layer, _ = with_random_blocks(torch.nn.Linear(64, 96), ["Q4_0"])
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x), x)[1], lambda x: x):
        layer(torch.ones(2, 3, 64, requires_grad=True))
    assert [type(x) for x in kept] == [QuantizedTensor]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_strided_inputs_and_parts_of_a_weight_read_the_blocks(mode, monkeypatch):
    torch.manual_seed(0)
    layers, results = with_random_blocks(torch.nn.Linear(64, 96), ["Q4_0"]), []
    monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    x = torch.randn(2, 3, 5, 64, requires_grad=True)
    for layer in layers:
        with mode():
            parts = [*layer.weight.chunk(3), *layer.weight.split([32, 64])]
            ys = [layer(x.transpose(0, 2)), layer(x[0].transpose(0, 1)), *(x @ part.T for part in parts)]
        gradients = [torch.autograd.grad(y.sin().sum(), x) for y in ys if mode is torch.enable_grad]
        results.append([[y.detach() for y in ys], gradients])
    assert_same(*results)


def test_rows_in_another_order_are_a_view():
    blocks = random_blocks("Q8_0", 8, 32)
    tensor = QuantizedTensor(blocks.view(2, 2, 2, -1).transpose(1, 2), "Q8_0", (8, 32))
    assert torch.equal(
        tensor + 0, QuantizedTensor(blocks, "Q8_0", (8, 32)).dequantize()[[0, 2, 1, 3, 4, 6, 5, 7]]
    )


def test_copies_casts_and_pickles_stay_quantized():
    layer, dense = with_random_blocks(torch.nn.Linear(64, 96), ["Q4_0"])
    for other in (
        copy.deepcopy(layer).double(),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer).to("cpu"),
    ):
        assert isinstance(other.weight, QuantizedTensor) and isinstance(other.weight, torch.nn.Parameter)
        x = torch.ones(1, 64, dtype=other.weight.dtype)
        torch.testing.assert_close(other(x).float(), dense(x.float()))


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.merge_and_unload(),
        lambda model: model.merge_and_unload(safe_merge=True),
        lambda model: model.lm_head.weight.mul_(2),
        lambda model: model.lm_head.weight.data[0].zero_(),
        lambda model: model.lm_head.weight.data.__setitem__((slice(2), 1), 0),
        lambda model: model.load_state_dict(model.state_dict()),
    ],
)
def test_a_write_raises_and_names_the_remedy(write):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    with pytest.raises((potluck.Error, RuntimeError), match=r"potluck\.save"):
        write(peft.get_peft_model(small("llama")[0], config))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("replica", [["cpu"], pytest.param(["cpu", "cpu"], marks=pytest.mark.slow)], ids=len)
def test_programs_keep_the_blocks_and_give_the_unpacked_models_results(kind, replica):
    model, dense = small(kind)
    with potluck.shard(model, replicas=[replica]) as program:
        assert_same(program(**text()).logits, eager(dense, **text()).logits)
        options = {**text(), "max_new_tokens": 4, "pad_token_id": 0}
        assert program.generate(**options).tolist() == dense.generate(**options).tolist()
        held = program.plan(**text()).weight_bytes
    copies = len(replica) if kind == "mixtral" else 1  # Experts as small as these go to every device.
    assert sum(held) < 1.15 * copies * blocks_bytes(model)
    assert min(held) > 0.25 * blocks_bytes(model)


def test_a_state_dict_goes_through_torchs_files_and_stays_quantized(tmp_path):
    (model, dense), other = small("gpt2"), small("gpt2")[1]
    torch.save(model.share_memory().state_dict(), tmp_path / "weights.pt")
    other.load_state_dict(torch.load(tmp_path / "weights.pt"), assign=True)
    assert b"potluck.weights" not in (tmp_path / "weights.pt").read_bytes()  # Modules may move.
    assert isinstance(other.transformer.h[0].mlp.c_fc.weight, QuantizedTensor)
    assert_same(eager(other, **text()).logits, eager(dense, **text()).logits)


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_what_cannot_take_a_quantized_model_names_the_remedy(tmp_path):
    model = small("llama")[0]
    with pytest.raises(potluck.Error, match=r"potluck\.save"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"is quantized.*adapter"):
        potluck.train(model.requires_grad_(), [text()], steps=1, devices="cpu")


def test_a_gradient_is_never_rounded_to_8_bits():
    weight = QuantizedTensor(random_blocks("Q4_0", 32, 64), "Q4_0", (32, 64), exact=False)
    x, grad = torch.randn(3, 32, requires_grad=True), torch.randn(3, 64)
    (x @ weight).backward(grad)
    torch.testing.assert_close(x.grad, grad @ weight.dequantize().T, rtol=0, atol=1e-5)


def test_training_rounds_no_activations_even_where_it_needs_no_gradient():
    layers = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 1).requires_grad_(False))
    data, results = list(torch.randn(4, 64)), []

    def loss_fn(model, batch):
        with torch.no_grad():
            target = model(batch)
        return (model(batch) + target).square().mean()

    for model in with_random_blocks(layers, ["Q4_0"], exact=False):
        options = {"eval_data": data, "eval_first": True, "devices": "cpu", "verbose": False}
        result = potluck.train(model, data, loss_fn, steps=1, batch_size=4, **options)
        results.append([*result.loss_history, result.eval_history[0].loss])
    assert results[0] == pytest.approx(results[1], rel=1e-5)
