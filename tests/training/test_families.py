"""Each family and adapter trains as in a plain loop, in each layout, or is refused with the true reason.

A seeded part runs by default. POTLUCK_SWEEP=all, as in `make test-families`, runs all.
"""

import os
import random

import pytest
import torch
import transformers
from backends.vulkan.conftest import driver  # noqa: F401
from training import families
from training import toy_models as toy

import potluck

LAYOUTS = {
    "one": {"devices": "cpu"},
    "micro": {"devices": "cpu", "micro_batch_size": 3},
    "workers": {"devices": "cpu,cpu", "shares": [3, 1]},
    "vulkan": {"devices": "vulkan:0"},
}
# What Vulkan cannot capture, and what the refusal must quote of the line or the reason.
REFUSED = {
    "CTC/wav2vec2": r"labels\.max\(\) >=",
    "CTC/hubert": r"labels\.max\(\) >=",
    "SequenceClassification/deberta-v2": r"\.nonzero\(\)",
    "peft/loha": r"torch\.rand\(1\) > module_dropout",
    "peft/lokr": r"torch\.rand\(1\) > module_dropout",
    "peft/vblora": r"isinf\(\)\.any\(\)",
    "peft/shira": "makes a sparse tensor",
}
# transformers 5.17 draws for LayerDrop at a rate of 0 too, and its experts read counts in the backward pass.
if transformers.__version__.startswith("5.17."):
    REFUSED |= {
        f"CausalLM/{name}": r"offs\.tolist" for name in ("mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss")
    }
    REFUSED |= {f"CausalLM/{name}": "layerdrop" for name in ("opt", "xglm", "bart")}
    REFUSED |= {f"Seq2SeqLM/{name}": "layerdrop" for name in ("bart", "marian", "pegasus")}
    REFUSED |= {"SpeechSeq2Seq/whisper": "layerdrop", "AudioClassification/wavlm": "skip_the_layer"}
BATCH_NORMS = {"ImageClassification/resnet", "SemanticSegmentation/segformer"}


def cases():
    every, draw = os.environ.get("POTLUCK_SWEEP") == "all", random.Random(0)
    for layout, count in {"one": 4, "micro": 12, "workers": 1, "vulkan": 1}.items():
        for name in families.NAMES if every else draw.sample(families.NAMES, count):
            yield name, layout


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* runs on the host")
@pytest.mark.parametrize(("name", "layout"), list(cases()))
def test_it_trains_as_in_a_plain_loop(name, layout, request):
    if layout == "vulkan":
        request.getfixturevalue("driver")
    (model, data), options = families.build(name), {"batch_size": 4, "steps": 2, "optimizer": sgd}

    def train():
        return potluck.train(model, data, shuffle=False, verbose=False, **options, **LAYOUTS[layout])

    if layout == "vulkan" and name in REFUSED:
        with pytest.raises(potluck.Error, match=REFUSED[name]):
            train()
    elif layout == "micro" and name in BATCH_NORMS:
        with pytest.warns(UserWarning, match="BatchNorm sees a micro-batch"):
            train()
    else:
        result = train()
        expected, losses = toy.plain_loop(model, data, lambda model, batch: model(**batch).loss, **options)
        assert result.loss_history == pytest.approx(losses, rel=1e-4)
        first, ours, theirs = (
            torch.cat([p.detach().flatten() for p in each.parameters()])
            for each in (model, result.model, expected)
        )
        assert (ours - theirs).norm() < 2e-3 * (theirs - first).norm()
