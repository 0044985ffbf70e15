import pytest
import torch
import transformers

import potluck

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("task", "kind", "options"),
    [
        ("feature-extraction", "BertModel", {}),
        ("text-classification", "BertForSequenceClassification", {}),
        ("text-generation", "LlamaForCausalLM", {"max_new_tokens": 3, "do_sample": False}),
    ],
)
def test_a_program_stands_in_for_its_model_in_a_pipeline(task, kind, options, monkeypatch):
    kind, tokenizer = getattr(transformers, kind), transformers.ByT5Tokenizer()
    model, complaints = kind(kind.config_class(vocab_size=384, **SIZES)).eval(), []
    monkeypatch.setattr(transformers.pipelines.base.logger, "error", complaints.append)
    with potluck.schedule(model, "cpu") as program:
        ours, theirs = (
            transformers.pipeline(task, model=each, tokenizer=tokenizer, device="cpu")("hi", **options)
            for each in (program, model)
        )
        assert not complaints
        with pytest.raises(TypeError, match="Give dtype="):
            program.to(torch.float16)
    if task == "feature-extraction":
        torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs))
    else:
        assert ours == [pytest.approx(theirs[0])]
