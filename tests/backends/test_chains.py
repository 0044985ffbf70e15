"""Fused kernels of training beside the operations that they replace: on a GPU, or in the interpreter."""

import os
from dataclasses import replace

import pytest
import torch
from backends.test_torch_code import split_of
from torch.nn import functional as F
from triton_offline import compile_only, mend_interpreter, pass_in_the_interpreter

import potluck
from potluck.backends.interface import Split
from potluck.backends.torch.chains import MIRRORED, _swapping_halves, add_product, run_chain, swap_halves
from potluck.backends.torch.codegen import compile_split, written_in_place
from potluck.backends.torch.fusion import fuse
from potluck.backends.torch.in_place import overwritten
from potluck.backends.torch.memory import is_view, peak_bytes
from potluck.compiler.passes.training.dropping import LEVELS
from potluck.compiler.passes.training.recompute import recompute
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.gradients import Gradients
from potluck.compiler.trace.tree_spec import flatten
from potluck.compiler.training import fuse_step
from potluck.ir.ops import Op, Value, aten
from potluck.ir.symbols import Binding, specialize
from potluck.weights.sources import Sources

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETING else "cuda")


def step_of(dtype=torch.float32, autocast=False, length=3, width=96, level=None):
    """A split that returns an adapted Llama's loss and gradients, and its inputs."""
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2176, "num_attention_heads": 2, "vocab_size": 50}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_key_value_heads=1)).to(dtype)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(potluck.quantize(model, "q8_0") if autocast else model, config)
    model.get_input_embeddings().weight.requires_grad_(not autocast)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    subject = Gradients(
        lambda model, ids: (model(ids, labels=ids).loss,), model, trained, {}, Sources(), autocast=autocast
    )
    tensors, spec = flatten(torch.randint(0, 50, (3, length)))
    capture, binding = Captures().find(0, subject, spec, tensors)
    graph = fuse_step(specialize(capture.graph, Binding(capture.equalities)))
    graph = specialize(graph if level is None else recompute(graph, capture.typical, level), binding)
    inputs = [*tensors, torch.tensor(0), *(weight.load() for weight in graph.weights.values())]
    return Split(graph.ops, (*graph.inputs, *graph.weights), graph.outputs), inputs


@pytest.mark.parametrize(
    ("dtype", "tolerance", "level"),
    [(torch.float32, 2e-5, None), (torch.float16, 2e-2, None), (torch.float32, 2e-5, LEVELS)],
    ids=str,
)
@(pytest.mark.slow if INTERPRETING else pytest.mark.gpu)
def test_kernels_give_the_plain_steps_loss_and_gradients(dtype, tolerance, level, monkeypatch):
    if INTERPRETING:
        mend_interpreter(monkeypatch)
    split, inputs = step_of(dtype, level=level)
    fused, inputs = fuse(split), [x.to(DEVICE) for x in inputs]
    assert {run_chain, add_product} <= {op.target for op in fused.ops}
    assert level is None or any(
        set(op.args[0].overwrites) - {None} for op in fused.ops if op.target is run_chain
    )
    into = {v: torch.empty(v.shape, dtype=v.dtype, device=DEVICE) for v in written_in_place(fused)}
    before = [x.clone() for x in inputs]
    found, expected = compile_split(fused, DEVICE, into)(*inputs), compile_split(split, DEVICE)(*inputs)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("kept", ["nothing", "a product", "a view of a product", "the activation"])
@(pytest.mark.slow if INTERPRETING else pytest.mark.gpu)
def test_kernels_write_only_over_what_nothing_reads_later(kept, monkeypatch):
    def gated(x, a, b, c):
        gate, up, grad = (torch.mm(x, weight) for weight in (a, b, c))
        active = F.silu(gate)
        y = torch.mm(active * up, a.T)
        of_up, of_gate = grad * active, aten.silu_backward(grad * up, gate)
        results = y, torch.mm(of_up, b.T), torch.mm(of_gate, c.T)
        others = {
            "a product": (up, grad),
            "a view of a product": (grad.T, up[1:]),
            "the activation": (active,),
        }
        return (*results, *others.get(kept, ()))

    if INTERPRETING:
        mend_interpreter(monkeypatch)
    tensors = torch.randn(7, 8), *torch.randn(3, 8, 2100) / 10
    fused = fuse(replace(split_of(gated, *tensors), trains=True))
    found = compile_split(fused, DEVICE)(*(x.to(DEVICE) for x in tensors))
    torch.testing.assert_close([x.cpu() for x in found], list(gated(*tensors)), atol=1e-4, rtol=1e-4)
    wide = peak_bytes(fused, lambda op: 0, in_place=overwritten) // (7 * 2100 * 4)
    assert wide == 4 if kept == "nothing" else any(op.target is run_chain for op in fused.ops)


@pytest.mark.slow
def test_them_in_the_interpreter():
    pass_in_the_interpreter(__file__, "test_kernels")


@pytest.mark.slow
def test_qloras_chains_spare_traffic_and_compile_for_a_card(monkeypatch):
    def traffic(split):
        return sum(x.nbytes for op in split.ops if not is_view(op) for x in (*op.inputs, *op.outputs))

    split, _ = step_of(autocast=True, length=1024, width=1024)
    fused = fuse(split)
    assert traffic(fused) < 0.65 * traffic(split)
    assert swap_halves not in {op.target for op in fused.ops}
    rotary = [op for op in fused.ops if op.target is run_chain and MIRRORED in "".join(op.args[0].lines)]
    assert len(rotary) == 4
    built = compile_only(monkeypatch, ("cuda", 90, 32))
    for op in fused.ops:
        if op in rotary or (op.target is run_chain and op.args[0].sums and op.args[0].shape[-1] == 1024):
            chain, values, numbers = op.args
            run_chain(chain, [torch.empty(x.shape, dtype=x.dtype) for x in values], numbers)
    assert built and all("ld.global.v4" in kernel.asm["ptx"] for kernel in built)


@pytest.mark.parametrize("width", [4, 5])
def test_only_equal_halves_are_swapped_as_one_operation(width):
    half = width // 2
    x, low, high, negated, y = (
        Value("", (1, n), torch.float32) for n in (width, half, width - half, width - half, width)
    )
    ops = [
        Op(aten.slice.Tensor, (x, 1, 0, half, 1), {}, (low,)),
        Op(aten.slice.Tensor, (x, 1, half, width, 1), {}, (high,)),
        Op(aten.neg.default, (high,), {}, (negated,)),
        Op(aten.cat.default, ([negated, low], 1), {}, (y,)),
    ]
    found = [op.target for op in _swapping_halves(ops, [y], set())]
    assert found == ([op.target for op in ops] if width % 2 else [swap_halves])
