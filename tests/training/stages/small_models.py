"""Tiny models of the real architectures, with dropout, and data for them."""

import peft
import torch
import transformers
from torch import nn
from torch.nn import functional

TEXT = {"vocab_size": 67, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.1}
ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self.block(a, b) for a, b in ((3, 4), (4, 8)))
        self.middle = self.block(8, 8)
        self.up = nn.ModuleList(self.block(a, b) for a, b in ((16, 4), (8, 4)))
        self.out = nn.Conv2d(4, 3, 1)

    @staticmethod
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU())

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = functional.avg_pool2d(skips[-1], 2)
        x = functional.dropout(self.middle(x), 0.1, self.training)
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return self.out(x)


class Stack(nn.Module):
    """Residual layers between an embedding and a head that is tied to it."""

    def __init__(self, layers=4, width=16, dropout=0.1):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(67, width)
        nn.init.normal_(self.embedding.weight, std=0.2)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Dropout(dropout),
                nn.Linear(4 * width, width),
            )
            for _ in range(layers)
        )

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return x @ self.embedding.weight.T


def next_token(model, tokens):
    return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def tokens(count=16, length=9):
    return list(torch.randint(3, 67, (count, length), generator=torch.Generator().manual_seed(1)))


def denoising(model, images):
    return functional.mse_loss(model(images), images)


def job(name, lora=False):
    """A model, its data, and its loss."""
    torch.manual_seed(0)
    texts = [{"input_ids": row[: 9 - i % 2], "labels": row[: 9 - i % 2]} for i, row in enumerate(tokens())]
    data, loss_fn, targets = texts, None, "all-linear"
    if name == "llama":
        config = transformers.LlamaConfig(**ENCODER, **TEXT, attention_dropout=0.1, num_key_value_heads=1)
        model = transformers.LlamaForCausalLM(config)
    elif name == "gpt2":
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_embd=16, n_layer=2, lora_alpha=2, n_head=2, **TEXT)
        )
    elif name == "bert":
        model = transformers.BertForMaskedLM(transformers.BertConfig(**ENCODER, **TEXT))
    elif name == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=67, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
    elif name == "vit":
        config = transformers.ViTConfig(**ENCODER, image_size=8, patch_size=4, hidden_dropout_prob=0.1)
        model = transformers.ViTForImageClassification(config)
        data = [{"pixel_values": torch.randn(3, 8, 8), "labels": torch.tensor(i % 2)} for i in range(16)]
    else:
        model, data, loss_fn, targets = (
            UNet(),
            list(torch.randn(16, 3, 8, 8)),
            denoising,
            r".*\d\.0|middle\.0",
        )
    if lora:
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return model, data, loss_fn
