"""Real models with their real weights run on Vulkan alone, within 1e-4 of torch's largest output."""

import re

import pytest
import torch
import transformers
from backends.vulkan.harness import assert_matches, rand
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import potluck

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("driver")]


def runs_on_vulkan_alone(model, **inputs):
    with torch.no_grad():
        expected = model.eval()(**inputs)[0]
    with potluck.schedule(model, devices="vulkan:0") as program:
        plan = program.reserve(**inputs)
        assert (plan.devices, len(plan.splits)) == (["vulkan:0"], 1)
        assert_matches(program(**inputs)[0], expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    ],
)
@pytest.mark.sweep(keep=1)
def test_a_language_model_on_a_padded_batch(name, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(["Bring a dish", "Yes"], padding=True, return_tensors="pt")
    runs_on_vulkan_alone(getattr(transformers, family).from_pretrained(name, dtype=torch.float32), **batch)


def test_vit():
    """On 3 by 5 patches, with their own position embeddings: all 14 by 14 take lavapipe a minute."""
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    embeddings, places = model.vit.embeddings, [0, *(1 + 14 * y + x for y in range(3) for x in range(5))]
    embeddings.position_embeddings.data = embeddings.position_embeddings.data[:, places]
    embeddings.image_size = embeddings.patch_embeddings.image_size = (48, 80)
    runs_on_vulkan_alone(model, pixel_values=rand(1, 3, 48, 80).tanh())


def test_resnet18():
    """timm's weights in transformers' network, which is the same but for its names."""
    renamings = {
        r"^conv1": "resnet.embedder.embedder.convolution",
        r"^bn1": "resnet.embedder.embedder.normalization",
        r"^layer(\d)": lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers",
        r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
        r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
        r"downsample.0": "shortcut.convolution",
        r"downsample.1": "shortcut.normalization",
        r"^fc": "classifier.1",
    }
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for old, new in renamings.items():
        weights = {re.sub(old, new, name): tensor for name, tensor in weights.items()}
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    model.load_state_dict(weights)
    runs_on_vulkan_alone(model, pixel_values=rand(1, 3, 96, 128))
