"""Attention reaches a backend as one operation however a model spells it, and gives the model's results."""

import math

import pytest
import torch
import transformers
from inference.tiny_models import VOCABULARY, assert_same, eager, text
from torch import nn

import potluck
from potluck.ir.attention import ATTENTION
from potluck.ir.ops import aten, unrolled

FUSED = (aten.scaled_dot_product_attention.default, ATTENTION)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
FAMILIES = {
    "gemma2": {**GROUPED, "sliding_window": 3, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "llama": GROUPED,
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 3},
    "codegen": {"rotary_dim": 4},
    "bloom": {},
    "mpt": {},
    "falcon": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
}


def language_model(family, implementation="eager", **options):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, **tokens, **SIZES, **FAMILIES.get(family, {}), **options
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)


def operations(session):
    return [op for schedule in session._bound for op in unrolled(schedule.graph.ops)]


def run(model, *args, device="cpu", tolerance=1e-4, **kwargs):
    """The operations that ran, once their results have proved to be the model's."""
    with potluck.schedule(model.eval(), device) as program:
        assert_same(program(*args, **kwargs), eager(model, *args, **kwargs), tolerance)
        return operations(program._session)


def is_spelled_out(ops):
    return any("softmax" in op.name and "log" not in op.name for op in ops)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_eager_attention_is_fused(family):
    ops = run(language_model(family), **text(3, 7))
    fused = [op for op in ops if op.target in FUSED]
    assert len(fused) == 2 and not is_spelled_out(ops)
    assert {op.args[1].shape[1] for op in fused} == {{"gemma2": 2, "llama": 2, "falcon": 1}.get(family, 4)}


@pytest.mark.slow
@pytest.mark.parametrize(("replicas", "part"), [([["cpu", "cpu"]], (4, 2)), ([["cpu"], ["cpu"]], (2, 4))])
def test_capped_attention_is_divided_by_heads_and_by_samples(replicas, part):
    model, batch = language_model("gemma2").eval(), text(4, 7)
    with potluck.shard(model, replicas=replicas) as program:
        assert_same(program(**batch), eager(model, **batch))
        queries = {op.args[0].shape[:2] for op in operations(program._session) if op.target is ATTENTION}
    assert queries == {part}


class Spelled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def future(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(1)


SPELLINGS = {
    "plain": lambda q, k, v: (q @ k.mT / math.sqrt(8)).softmax(-1) @ v,
    "filled": lambda q, k, v: (q * 0.3 @ k.mT).masked_fill(future(q), -math.inf).softmax(-1) @ v,
    "chosen": lambda q, k, v: torch.where(~future(q), q @ k.mT, -1e9).mul(0.5).softmax(-1) @ (2 * v),
    "capped": lambda q, k, v: (3 * (q @ k.mT / 4).tanh() + q[0, 0, :, 0]).softmax(3) @ v,
    "one head": lambda q, k, v: torch.bmm(torch.bmm(q[:, 0], k[:, 0].mT).softmax(-1), v[:, 0]),
    "shared keys": lambda q, k, v: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1],
}
OTHERS = {
    "weights returned": lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
    "scores read": lambda q, k, v: (scores := q @ k.mT).softmax(-1) @ v + scores.sum(),
    "over queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "transposed": lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    "mild fill": lambda q, k, v: (q @ k.mT).masked_fill(future(q), -2.0).softmax(-1) @ v,
    "capped last": lambda q, k, v: (q @ k.mT + q[0, 0, :, 0]).tanh().softmax(-1) @ v,
    "zeroed": lambda q, k, v: (q @ k.mT).softmax(-1).masked_fill(future(q), 0.0) @ v,
}


@pytest.mark.parametrize("name", [*SPELLINGS, *OTHERS])
def test_only_attention_whose_weights_nothing_else_reads_is_fused(name):
    torch.manual_seed(0)
    ops = run(Spelled((SPELLINGS | OTHERS)[name]), *torch.randn(3, 2, 3, 5, 8))
    assert is_spelled_out(ops) == (name in OTHERS) != any(op.target in FUSED for op in ops)
