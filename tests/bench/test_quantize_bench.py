import pytest
from models.gguf_models import tiny, tokenizer

import potluck
from potluck.bench.quantize import rows


@pytest.mark.slow
def test_both_files_are_scored_against_the_original(llama_cpp, tmp_path):
    potluck.save(tiny("llama", 256, max_position_embeddings=256), tokenizer(), tmp_path / "tiny")
    fine, size, _, coarse, *_ = rows(str(tmp_path / "tiny"), ["q8_0", "q4_k_m"], 300)
    assert 0 < 20 * fine.ours < coarse.ours != coarse.theirs
    assert 0.5 < fine.ratio < 1.2 and 0.5 < coarse.ratio < 1.2
    assert size.met and size.ratio == pytest.approx(1, abs=0.001)


def test_a_missing_rival_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(potluck.Error, match="llama-quantize was not found"):
        next(rows("gpt2", ["q8_0"], 256))
