"""Small models of the real architectures, in training mode, and batches for them."""

import torch
import transformers

TEXT = {"vocab_size": 131, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}


def shaken(model):
    """Biases start at zero and norms at one, which would hide a factor that is left out."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.train()


def gpt2(layers=2):
    config = transformers.GPT2Config(n_embd=32, n_layer=layers, n_head=4, n_positions=64, **TEXT)
    return shaken(transformers.GPT2LMHeadModel(config))


def llama(layers=2):
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=2, **ENCODER, **TEXT)
    return shaken(transformers.LlamaForCausalLM(config))


def bert(layers=2):
    return shaken(
        transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=layers, **ENCODER, **TEXT))
    )


def resnet18(layers=2, width=8):
    sizes = [width, 2 * width, 4 * width, 8 * width]
    config = transformers.ResNetConfig(
        embedding_size=width, hidden_sizes=sizes, depths=[layers] * 4, layer_type="basic", num_labels=10
    )
    return shaken(transformers.ResNetForImageClassification(config))


def text(rows, length):
    """Padded rows, whose padding is ignored."""
    mask = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
    tokens = torch.randint(131, (rows, length)) * mask
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def images(rows, side=64):
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(10, (rows,))}


def own_loss(model, batch):
    return model(**batch).loss
