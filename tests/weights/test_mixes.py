import gguf
import numpy as np
import pytest

from potluck.weights.mixes import MIXES, MixFacts, check_mix, format_for


def write_llama(path, facts, width, fused):
    """As little of a file as llama-quantize needs. Its matrices have one row."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(facts.layers)
    writer.add_context_length(16)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(facts.heads)
    writer.add_head_count_kv(facts.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    roles = ["attn_qkv"] if fused else ["attn_q", "attn_k", "attn_v"]
    roles += ["attn_output", *(f"ffn_{each}{'_exps' * bool(facts.experts)}" for each in ("up", "down"))]
    if facts.experts:
        writer.add_expert_count(facts.experts)
        writer.add_expert_used_count(2)
        roles.append("ffn_gate_inp")
    names = ["token_embd", *["output"] * (not facts.tied)]
    for name in names + [f"blk.{layer}.{role}" for layer in range(facts.layers) for role in roles]:
        writer.add_tensor(f"{name}.weight", np.ones((2, width), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("facts", "width", "fused"),
    [
        (MixFacts(18, 8, 2, 0, False), 256, False),
        (MixFacts(12, 4, 4, 0, True), 256, True),
        (MixFacts(9, 9, 3, 0, True), 576, False),
        (MixFacts(9, 4, 4, 0, False), 96, False),
        (MixFacts(4, 8, 2, 8, False), 256, False),
        (MixFacts(8, 8, 4, 4, False), 256, False),
        (MixFacts(80, 8, 1, 0, False), 256, True),
    ],
)
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(facts, width, fused, llama_cpp, tmp_path):
    write_llama(tmp_path / "in.gguf", facts, width, fused)
    for mix in MIXES:
        llama_cpp("llama-quantize", tmp_path / "in.gguf", tmp_path / "out.gguf", mix, 1)
        theirs = {each.name: each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
        assert {name: format_for(mix, name, width, facts) for name in theirs} == theirs, mix


def test_a_row_that_no_block_fills_has_16_bits():
    assert format_for("q4_k_m", "blk.0.ffn_up.weight", 40, MixFacts(2, 4, 4, 0, False)) == "F16"


def test_names_are_taken_in_any_letter_case():
    assert [check_mix(name) for name in ("q4_k_m", "Q4_k", "bF16")] == ["Q4_K_M", "Q4_K_M", "BF16"]
    with pytest.raises(ValueError, match=r"'int4'.*q4_k_m"):
        check_mix("int4")
    with pytest.raises(TypeError, match="q4_k_m"):
        check_mix(4)
