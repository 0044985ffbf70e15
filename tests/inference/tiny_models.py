"""Small models of the real architectures, and the comparison that every layout must pass."""

import functools

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_flatten

VOCABULARY = 211
_TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
_ENCODER = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}


def _shaken(model):
    """Biases start at zero and norms at one, which would hide a bias that is added twice."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


@functools.cache
def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=48, n_layer=2, n_head=6, n_positions=320, **_TEXT)
    return _shaken(transformers.GPT2LMHeadModel(config))


@functools.cache
def llama(heads=9, key_value_heads=3, layers=2, kind="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=8 * heads,
        head_dim=8,
        intermediate_size=192,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        **_TEXT,
        **options,
    )
    return _shaken(transformers.AutoModelForCausalLM.from_config(config))


@functools.cache
def bert():
    torch.manual_seed(0)
    return _shaken(transformers.BertModel(transformers.BertConfig(vocab_size=VOCABULARY, **_ENCODER)))


@functools.cache
def vit():
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=10, **_ENCODER)
    return _shaken(transformers.ViTForImageClassification(config))


def mlp(width=64, depth=4):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))).eval()


def text(batch=2, length=7):
    """Left-padded rows of unequal lengths."""
    ids = torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = (torch.arange(length) >= torch.arange(batch)[:, None] % length).long()
    return {"input_ids": ids, "attention_mask": mask}


def inputs_for(model, batch=2):
    return (
        {"pixel_values": torch.randn(batch, 3, 16, 16)} if model.config.model_type == "vit" else text(batch)
    )


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def assert_same(found, expected, tolerance=1e-4):
    """The same containers, and tensors within `tolerance` of the largest value."""
    (found, found_form), (expected, expected_form) = tree_flatten(found), tree_flatten(expected)
    assert found_form == expected_form
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert not ours.requires_grad
            largest = theirs.abs().max().item() if theirs.is_floating_point() and theirs.numel() else 0
            torch.testing.assert_close(ours, theirs.detach(), rtol=0, atol=tolerance * largest)
        else:
            assert ours == theirs


def eager(model, *args, **kwargs):
    if getattr(getattr(model, "config", None), "use_cache", False):
        kwargs = {"use_cache": False, **kwargs}
    with torch.no_grad():
        return model(*args, **kwargs)
