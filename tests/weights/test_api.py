"""`potluck.quantize` takes any module, and its result means what it would with the weights unpacked."""

import copy
import functools

import peft
import pytest
import torch
import transformers
from inference.tiny_models import assert_same, eager, llama, text
from models.gguf_models import tiny, tokenizer
from torch import nn

import potluck
from potluck.weights import quantized
from potluck.weights.mixes import MixFacts, format_for
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.roles import matrices

SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}


class Attending(nn.Module):
    """Attention to itself, to another sequence, and to one of another width."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(64, 2, 256, batch_first=True)
        self.narrow = nn.MultiheadAttention(64, 2, kdim=32, vdim=32, batch_first=True)

    def forward(self, x):
        y = self.decoder(x[:, :3], self.encoder(x))
        return self.narrow(y, x[..., :32], x[..., 32:])[:1]


@functools.cache
def example(kind):
    """A model and its inputs, the first of which can take a gradient."""
    torch.manual_seed(0)
    embedded, ids = {"inputs_embeds": torch.randn(2, 5, 64)}, torch.randint(3, 99, (2, 4))
    if kind == "attention":
        return Attending().eval(), {"x": torch.randn(2, 5, 64)}
    options, inputs, auto = {
        "bert": (SIZES, embedded, transformers.AutoModelForMaskedLM),
        "vit": (
            SIZES | {"image_size": 16, "patch_size": 8, "num_labels": 50},
            {"pixel_values": torch.randn(2, 3, 16, 16)},
            transformers.AutoModelForImageClassification,
        ),
        "whisper": (
            {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 6, "pad_token_id": 0}
            | {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in WHISPER.items()},
            {"input_features": torch.randn(2, 8, 12), "decoder_input_ids": ids},
            transformers.AutoModelForSpeechSeq2Seq,
        ),
        "t5": (
            {"d_model": 64, "d_ff": 256, "d_kv": 32, "num_layers": 1, "num_heads": 2},
            embedded | {"decoder_input_ids": ids},
            transformers.AutoModelForSeq2SeqLM,
        ),
        "gpt2": ({"n_embd": 64, "n_layer": 1, "n_head": 2}, embedded, transformers.AutoModelForCausalLM),
        "mixtral": (SIZES | EXPERTS, embedded, transformers.AutoModelForCausalLM),
        "gpt_oss": (SIZES | EXPERTS | {"head_dim": 32}, embedded, transformers.AutoModelForCausalLM),
    }[kind]
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, bos_token_id=1, eos_token_id=2, **options)
    return auto.from_config(config).eval(), inputs


WHISPER = {"layers": 1, "attention_heads": 2, "ffn_dim": 256}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
KINDS = ["bert", "vit", "whisper", "t5", "gpt2", "mixtral", "gpt_oss", "attention"]


def formats(model):
    found = model.named_parameters(remove_duplicate=False)
    return {name: p.format for name, p in found if isinstance(p, QuantizedTensor)}


@functools.cache
def pair(kind):
    """A quantized model, and the same with its weights unpacked."""
    small, dense = potluck.quantize(example(kind)[0], "q4_k_m"), copy.deepcopy(example(kind)[0])
    dense.load_state_dict(small.state_dict())
    return small, dense


@pytest.mark.parametrize("kind", KINDS)
def test_eager_results_and_the_gradients_of_inputs_are_the_unpacked_models(kind):
    (model, inputs), results = example(kind), []
    for each in pair(kind):
        name, x = next(iter(inputs.items()))
        y = each(**inputs | {name: (x := x.clone().requires_grad_())})[0]
        results.append([y.detach(), eager(each, **inputs)[0], *torch.autograd.grad(y.sin().sum(), x)])
    assert_same(*results)
    original = eager(model, **inputs)[0]
    assert 0 < (results[0][0] - original).norm() < 0.15 * original.norm()
    small = pair(kind)[0]
    assert [type(each) for each in small.modules()] == [type(each) for each in model.modules()]
    assert len(list(small.parameters())) == len(list(model.parameters()))
    left = [name for name, p in small.named_parameters() if p.ndim > 1 and name not in formats(small)]
    kept = ("position", "token_type", "wpe", "bias", "conv", "patch", "cls_token", "gate.weight", "router")
    assert all(any(word in name for word in kept) for name in left)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sharded", [False, True])
def test_programs_give_the_unpacked_models_results(kind, sharded):
    (small, dense), inputs = pair(kind), example(kind)[1]
    with (
        potluck.shard(small, replicas=[["cpu"] * 2]) if sharded else potluck.schedule(small, "cpu") as program
    ):
        assert_same(program(**inputs)[0], eager(dense, **inputs)[0])


def test_the_original_is_untouched_and_shares_nothing():
    model = llama(8, 4)
    before, small = copy.deepcopy(model.state_dict()), potluck.quantize(model, "Q8_0")
    small.model.norm.weight.data.zero_()
    assert_same(dict(model.state_dict()), dict(before), tolerance=0)
    assert not formats(model) and all(p.requires_grad for p in model.parameters())
    assert small.lm_head.weight is small.model.embed_tokens.weight and small.config is not model.config


def test_parameters_that_share_their_numbers_stay_tied():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data = model[0].weight.data
    small = potluck.quantize(model, "q4_0")
    assert small[0].weight is small[1].weight


@pytest.mark.parametrize(("dtype", "exact"), [(torch.float32, True), (torch.bfloat16, False)])
def test_the_dtype_is_kept_and_fp32_is_exact(dtype, exact):
    small = potluck.quantize(nn.Linear(64, 8, dtype=dtype), "q4_0")
    assert small.weight.exact == exact and small(torch.ones(64, dtype=dtype)).dtype == dtype


LLAMA = {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"}
LLAMA |= {"self_attn.o_proj": "attn_output", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
GPT2 = {"attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output", "mlp.c_proj": "ffn_down"}
BERT = {"attention.self.value": "attn_v", "attention.output.dense": "attn_output", "output.dense": "ffn_down"}
T5 = {"0.SelfAttention.v": "attn_v", "0.SelfAttention.o": "attn_output", "1.DenseReluDense.wo": "ffn_down"}


@pytest.mark.parametrize(
    ("kind", "prefix", "roles"),
    [
        ("llama", "layers.{}", LLAMA),
        ("mixtral", "layers.{}", {"self_attn.k_proj": "attn_k", "mlp.experts.down_proj": "ffn_down_exps"}),
        ("gpt2", "h.{}", GPT2),
        ("bert", "encoder.layer.{}", BERT),
        ("t5", "encoder.block.{}.layer", T5),
    ],
)
def test_matrices_get_the_types_that_a_file_gives_them(kind, prefix, roles):
    sizes = {"hidden_size": 256, "num_hidden_layers": 16, "num_attention_heads": 8, "num_key_value_heads": 2}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    found = {each.name.removesuffix(".weight"): each for each in matrices(model)}
    facts = MixFacts(16, 8, 2, 8 if kind == "mixtral" else 0, False)
    for mix in ("q4_k_m", "q4_k_s", "q3_k_m", "q2_k"):
        for layer in range(16):
            for name, role in roles.items():
                ours = found[f"{prefix.format(layer)}.{name}"]
                expected = format_for(mix, f"blk.{layer}.{role}.weight", 256, facts)
                assert format_for(mix, ours.role, 256, ours.facts) == expected


def test_an_output_layer_is_finer_and_so_is_an_embedding_that_is_tied_to_it():
    model = nn.ModuleDict({"tokens": nn.Embedding(9, 256), "lm_head": nn.Linear(256, 9)})
    assert list(formats(potluck.quantize(model, "q4_0")).values()) == ["Q4_0", "Q6_K"]
    model["lm_head"].weight = model["tokens"].weight
    assert list(formats(potluck.quantize(model, "q4_0")).values()) == ["Q6_K", "Q6_K"]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_what_cannot_be_in_blocks_stays_as_it_is():
    others = [nn.Linear(40, 8), nn.Embedding(8, 32, max_norm=1), nn.Conv1d(32, 32, 32)]
    others += [
        norm(nn.Linear(32, 8)) for norm in (nn.utils.weight_norm, nn.utils.parametrizations.weight_norm)
    ]
    assert list(formats(potluck.quantize(nn.ModuleList([nn.Linear(32, 8), *others]), "q4_0"))) == ["0.weight"]


def test_an_adapter_stays_trainable():
    config = peft.LoraConfig(r=32, target_modules=["v_proj"])
    small = potluck.quantize(peft.get_peft_model(copy.deepcopy(llama(8, 4)), config), "q4_0")
    small(**text()).logits.sum().backward()
    assert [p.grad is not None for name, p in small.named_parameters() if "lora" in name] == [True] * 4
    assert sum("v_proj.base_layer" in name for name in formats(small)) == 2


def test_only_the_chosen_experts_are_read_and_never_all_at_once(monkeypatch):
    small, read, product = pair("mixtral")[0], [], quantized._product
    monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    monkeypatch.setattr(quantized, "_product", lambda x, matrix: read.append(matrix) or product(x, matrix))
    for implementation in ("grouped_mm", "batched_mm", "eager"):
        read.clear()
        model = copy.deepcopy(small)
        model.set_experts_implementation(implementation)
        model.model.layers[0].mlp(torch.ones(1, 1, 64, requires_grad=True)).sum().backward()
        assert len(read) == 2 * 2 * 2  # Experts, their matrices, and passes.


def spoilt():
    model = nn.Sequential(nn.Linear(32, 8))
    model[0].weight.data[1, 2] = torch.nan
    return model


@pytest.mark.parametrize(
    ("make", "type", "message"),
    [
        (lambda: pair("gpt2")[0], "q4_0", "already quantized"),
        (lambda: nn.Linear(32, 8, device="meta"), "q4_0", "weight is on the meta device"),
        (lambda: nn.LazyLinear(8), "q4_0", "no shape yet"),
        (lambda: nn.Linear(33, 8), "q4_0", "nothing to quantize"),
        (nn.ReLU, "q4_0", "nothing to quantize"),
        (spoilt, "q4_0", r"0\.weight.*NaN"),
        (lambda: nn.Linear(32, 8), "nf4", "q4_k_m"),
        (lambda: nn.Linear(32, 8), "f16", "Cast the model"),
        (lambda: "gpt2", "q4_0", "not a str"),
    ],
)
def test_bad_input_gets_a_clear_error(make, type, message):
    with pytest.raises((TypeError, ValueError), match=message):
        potluck.quantize(make(), type)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "gpt2", "mixtral"])
def test_a_language_model_gets_the_weights_of_its_file(case, tmp_path):
    model = tiny(case, 256)
    potluck.save(model, tokenizer(), tmp_path / "model.gguf", quantize="q4_k_m")
    ours, stored = potluck.quantize(model, "q4_k_m"), potluck.load(tmp_path / "model.gguf", torch.float32)[0]
    assert formats(ours) == formats(stored) and "Q6_K" in formats(ours).values()
    assert_same(eager(ours, **text()).logits, eager(stored, **text()).logits)
