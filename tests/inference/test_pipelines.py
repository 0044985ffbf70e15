import pytest
import torch
import transformers
from training import families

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


@pytest.mark.filterwarnings("ignore:generate takes the general path")
def test_a_program_transcribes_in_a_pipeline():
    model, sound = families.build("SpeechSeq2Seq/whisper", init_std=0.3)[0].eval(), torch.randn(8000).numpy()
    parts = {
        "tokenizer": transformers.WhisperTokenizer(vocab={f"t{i}": i for i in range(64)}, merges=[]),
        "feature_extractor": transformers.WhisperFeatureExtractor(chunk_length=1, hop_length=250),
    }
    with potluck.schedule(model, "cpu") as program:
        ours, theirs = (
            transformers.pipeline("automatic-speech-recognition", model=each, device="cpu", **parts)(
                sound, generate_kwargs={"max_new_tokens": 4, "min_new_tokens": 4}
            )
            for each in (program, model)
        )
    assert ours == theirs != {"text": ""}
