"""A language model's loss is computed in pieces of the vocabulary, and equals autograd's on whole logits."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import potluck
from potluck.backends.torch import codegen
from potluck.backends.torch import cross_entropy as in_torch
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.compiler import training
from potluck.data.samples import next_token_loss
from potluck.ir.builder import VIEWS
from potluck.ir.library import REFERENCES
from potluck.ir.ops import aten, unrolled
from potluck.training.replicas.device_model import DeviceModel
from potluck.weights import cross_entropy
from potluck.weights.backward import QUANTIZED_LINEAR_BACKWARD
from potluck.weights.cross_entropy import LINEAR_CROSS_ENTROPY, LINEAR_CROSS_ENTROPY_BACKWARD
from potluck.weights.formats import FLOATS
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_LINEAR
from potluck.weights.quantized import QuantizedTensor

CLASSES = 101
CLASS_WEIGHTS = torch.linspace(0, 2, CLASSES)
VULKAN = pytest.param("vulkan:0", marks=pytest.mark.slow)
DEVICES = ["cpu", VULKAN, pytest.param("cuda:0", marks=pytest.mark.gpu)]
SIZES = {"vocab_size": CLASSES, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CLASSES_AT_ONCE", 40)
    torch.manual_seed(0)


@pytest.fixture
def steps(monkeypatch):
    """The operations of each step that is compiled."""
    found, compile_step = [], training.compile_graph

    def noting(*arguments, **options):
        graph = compile_step(*arguments, **options)
        found.append(list(unrolled(graph.ops)))
        return graph

    monkeypatch.setattr(training, "compile_graph", noting)
    return found


def batch_of(rows, length, ignored=0.5):
    ids = torch.randint(0, CLASSES, (rows, length))
    labels = torch.randint(0, CLASSES, ids.shape).masked_fill(torch.rand(ids.shape) < ignored, -100)
    return {"input_ids": ids, "labels": labels}


def dense_twin(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, QuantizedTensor):
                setattr(module, name, nn.Parameter(weight.dequantize().clone(), requires_grad=False))
    return twin


def check(model, loss_fn, device, *batches, precision=None, tolerance=2e-5):
    twin, function = dense_twin(model), lambda model, batch: (loss_fn(model, batch),)
    compiled = DeviceModel(model, device)
    try:
        for batch in batches:
            compiled.clear_gradients()
            twin.zero_grad()
            (expected := loss_fn(twin, batch)).backward()
            (loss,) = compiled.run(function, batch, seed=0, gradients=True, precision=precision)
            assert loss == pytest.approx(expected.item(), rel=tolerance)
            compiled.download_gradients()
            theirs = {name: p.grad for name, p in twin.named_parameters() if p.grad is not None}
            floor = 0.01 * max(grad.abs().max().item() for grad in theirs.values())
            for name, grad in theirs.items():
                bound = tolerance * max(grad.abs().max().item(), floor)
                assert (model.get_parameter(name).grad.cpu() - grad).abs().max() <= bound, name
        assert not compiled.fallbacks
    finally:
        compiled.close()


def holds_logits(ops):
    """Whether anything has a number for each class and token. The tests' tokens are no multiple of 4."""
    shapes = [value.shape for op in ops for value in op.outputs if value.dtype.is_floating_point]
    return any(
        CLASSES in shape and torch.Size(shape).numel() // CLASSES not in (1, 4, 32) for shape in shapes
    )


class Head(nn.Module):
    def __init__(self, after=lambda logits: logits, frozen=False):
        super().__init__()
        self.embed, self.head, self.after = nn.Embedding(CLASSES, 32), nn.Linear(32, CLASSES), after
        self.head.requires_grad_(not frozen)

    def forward(self, ids):
        return self.after(self.head(self.embed(ids)))


def plain(**options):
    def loss_fn(model, batch):
        logits = model(batch["input_ids"]).flatten(0, 1)
        return functional.cross_entropy(logits, batch["labels"].flatten(), **options)

    return loss_fn


def shifted(model, batch):
    logits, labels = model(batch["input_ids"])[:, :-1].reshape(-1, CLASSES), batch["labels"][:, 1:].flatten()
    return functional.cross_entropy(logits, labels, label_smoothing=0.2)


def weighted(model, batch):
    return (plain(reduction="none")(model, batch) * batch["input_ids"].flatten()).sum()


def next_token(model, batch):
    return next_token_loss(model, {"inputs": batch["input_ids"], "targets": batch["labels"]})[0]


def own(model, batch):
    return model(**batch).loss


def capped(logits):
    return (logits * 3 / 2).tanh() * 2


CASES = {
    "frozen": (lambda: Head(frozen=True), next_token),
    "frozen, capped and weighted": (lambda: Head(capped, frozen=True), weighted),
    "trained, scaled": (lambda: Head(lambda logits: logits / 0.25), plain()),
    "trained, capped, shifted and smoothed": (lambda: Head(capped), shifted),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_are_autograds_without_whole_logits(case, device, steps):
    make, loss_fn = CASES[case]
    check(make(), loss_fn, device, batch_of(3, 7), batch_of(3, 91, ignored=0.8))
    targets = [op.target for op in steps[0]]
    assert not holds_logits(steps[0]) and targets.count(LINEAR_CROSS_ENTROPY) == 1
    # A frozen head's logits are made once.
    assert targets.count(LINEAR_CROSS_ENTROPY_BACKWARD) == ("trained" in case)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_sweep_of_cuda_which_takes_every_row_agrees_too(case, monkeypatch):
    monkeypatch.setattr(in_torch, "_skips_rows", lambda _: False)
    make, loss_fn = CASES[case]
    check(make(), loss_fn, "cpu", batch_of(3, 7))


@pytest.mark.parametrize("case", CASES)
def test_the_reference_is_autograds(case, monkeypatch):
    for target in cross_entropy.CROSS_ENTROPIES:
        monkeypatch.setitem(codegen._BINDINGS, target, REFERENCES[target])
    make, loss_fn = CASES[case]
    check(make(), loss_fn, "cpu", batch_of(3, 7))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frozen", [True, False])
def test_no_label_or_every_label_may_be_ignored(frozen, device):
    check(Head(frozen=frozen), next_token, device, *(batch_of(3, 7, share) for share in (0, 1, 0.5)))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("factor", "frozen"), [(1e-12, False), (1e9, True)])
def test_in_16_bits_gradients_of_any_size_need_no_loss_scale(factor, frozen, device):
    model, loss_fn = Head(frozen=frozen), lambda model, batch: next_token(model, batch) * factor
    tolerance = 2e-3 if device.startswith("vulkan") else 2e-2
    check(model, loss_fn, device, batch_of(3, 7), precision="bf16", tolerance=tolerance)


@pytest.mark.parametrize("device", ["cpu", VULKAN])
@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_that_is_no_class_is_an_error(label, device):
    batch = batch_of(3, 7)
    batch["labels"][1, 2] = label
    compiled = DeviceModel(Head(frozen=True), device)
    with pytest.raises((IndexError, RuntimeError, potluck.Error), match="out of"):
        compiled.run(lambda *given: (next_token(*given),), batch, seed=0, gradients=True)
    compiled.close()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_transposed_logits_are_not_held_either(reduction, steps):
    def loss_fn(model, batch):
        logits = model(batch["input_ids"]).transpose(1, 2)
        return (
            functional.cross_entropy(logits, batch["labels"], reduction=reduction) * batch["input_ids"]
        ).sum()

    check(Head(), loss_fn, "cpu", batch_of(3, 7))
    assert not holds_logits(steps[0])


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("vulkan:0", marks=[pytest.mark.slow, pytest.mark.sweep(keep=1)]), DEVICES[2]],
)
@pytest.mark.parametrize(
    ("frozen", "reduction"), [(True, "mean"), (False, "mean"), (True, "sum"), (False, "none")]
)
def test_class_weights_need_no_whole_logits(frozen, reduction, device, steps):
    def loss_fn(model, batch):
        return plain(weight=CLASS_WEIGHTS, reduction=reduction)(model, batch).square().sum()

    check(Head(frozen=frozen), loss_fn, device, batch_of(3, 7))
    assert not holds_logits(steps[0])


def with_z_loss(model, batch):
    logits = model(batch["input_ids"]).flatten(0, 1)
    return functional.cross_entropy(logits, batch["labels"].flatten()) + logits.logsumexp(1).square().mean()


@pytest.mark.parametrize("loss_fn", [with_z_loss, plain(weight=CLASS_WEIGHTS, label_smoothing=0.1)])
def test_a_loss_that_needs_whole_logits_is_left_alone(loss_fn, steps):
    check(Head(), loss_fn, "cpu", batch_of(3, 7))
    assert holds_logits(steps[0]) and LINEAR_CROSS_ENTROPY not in [op.target for op in steps[0]]


@pytest.mark.parametrize("device", DEVICES)
def test_evaluation_holds_no_logits_either(device, steps):
    model, batch = Head(capped), batch_of(3, 7)
    expected = shifted(model, batch).item()
    compiled = DeviceModel(model, device)
    (loss,) = compiled.run(lambda *given: (shifted(*given),), batch, seed=0, gradients=False)
    compiled.close()
    assert loss == pytest.approx(expected, rel=1e-5) and not holds_logits(steps[0])


def family(name):
    import transformers as t

    seq2seq = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": CLASSES}
    makers = {
        "llama": lambda: t.LlamaForCausalLM(t.LlamaConfig(**SIZES, tie_word_embeddings=True)),
        "gemma2": lambda: t.Gemma2ForCausalLM(
            t.Gemma2Config(**SIZES, head_dim=16, final_logit_softcapping=0.3)
        ),
        "cohere": lambda: t.CohereForCausalLM(t.CohereConfig(**SIZES, bos_token_id=1, eos_token_id=2)),
        "bert": lambda: t.BertForMaskedLM(t.BertConfig(**SIZES)),
        "bart": lambda: t.BartForConditionalGeneration(
            t.BartConfig(**seq2seq, encoder_ffn_dim=64, decoder_ffn_dim=64)
        ),
        "t5": lambda: t.T5ForConditionalGeneration(
            t.T5Config(vocab_size=CLASSES, d_model=32, d_ff=64, num_layers=1, decoder_start_token_id=0)
        ),
    }
    return makers[name]().eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2", "cohere", "bert", "bart", "t5"])
def test_transformers_own_losses_are_found(name, steps):
    items = {"num_items_in_batch": torch.tensor(17)} if name == "llama" else {}
    check(family(name), own, "cpu", batch_of(3, 7) | items, tolerance=1e-4)
    assert not holds_logits(steps[0])


def adapted(targets, quantize="q8_0", dtype=torch.float32):
    import peft
    import transformers as t

    model = t.LlamaForCausalLM(t.LlamaConfig(**SIZES)).to(dtype)
    model = potluck.quantize(model, quantize) if quantize else model
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    for name, weight in model.named_parameters():
        if (
            "lora_B" in name
        ):  # As after some training. peft's random ones would swamp the model's own weights.
            nn.init.normal_(weight, std=0.02)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("targets", "precision"), [("all-linear", None), (["up_proj", "lm_head"], "bf16")])
def test_qlora_reads_blocks_in_both_directions_and_unpacks_no_weight(targets, precision, device, steps):
    tolerance = 2e-5 if not precision else 4e-3 if device.startswith("vulkan") else 4e-2
    check(adapted(targets), own, device, batch_of(3, 7), precision=precision, tolerance=tolerance)
    targets = [op.target for op in steps[0]]
    assert targets.count(QUANTIZED_LINEAR) == 7 and QUANTIZED_LINEAR_BACKWARD in targets
    assert [op.outputs[0].shape for op in steps[0] if op.target is DEQUANTIZE] == [(3, 7, 32)]  # Embeddings.
    assert not holds_logits(steps[0])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_an_adapter_on_a_bf16_head_is_part_of_the_loss(device, steps):
    check(adapted(["lm_head"], None, torch.bfloat16), own, device, batch_of(3, 7), tolerance=3e-2)
    assert not holds_logits(steps[0])


@pytest.mark.slow
def test_units_that_multiply_bf16_need_no_scan_of_an_operand(steps, monkeypatch):
    """Any device can run what is compiled for those units."""
    monkeypatch.setattr(VulkanBackend, "multiplies_bf16", True)
    check(
        adapted(["up_proj", "down_proj"]), own, "vulkan:0", batch_of(3, 7), precision="bf16", tolerance=4e-2
    )
    products = [op for op in steps[0] if op.target in (aten.mm.default, QUANTIZED_LINEAR_BACKWARD)]
    assert {op.args[0].dtype for op in products} == {torch.bfloat16}
    assert sum(op.target is aten.amax.default for op in steps[0]) <= 4  # Attention's, which is in float16.


@pytest.mark.slow
@pytest.mark.parametrize(("form", "device"), [("BF16", "cpu"), ("F16", "vulkan:0")])
def test_frozen_16_bit_weights_are_multiplied_as_they_are_stored(form, device, steps):
    model = Head(frozen=True)
    model.embed = nn.Sequential(nn.Embedding(CLASSES, 24), nn.Linear(24, 64), nn.Tanh(), nn.Linear(64, 32))
    for layer in (model.embed[1], model.embed[3], model.head):
        stored = layer.weight.detach().to(FLOATS[form]).view(torch.uint8)
        layer.weight = nn.Parameter(QuantizedTensor(stored, form, layer.weight.shape), requires_grad=False)
    check(model, next_token, device, batch_of(3, 7))
    check(model, next_token, device, batch_of(3, 7), precision="bf16", tolerance=3e-2)
    made = [op.outputs[0].shape for op in steps[-1] if op.target not in VIEWS]
    assert {(64, 24), (32, 64), (CLASSES, 32)}.isdisjoint(made)
