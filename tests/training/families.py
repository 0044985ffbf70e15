"""Tiny models of transformers' families and peft's methods, with no dropout, and samples for each."""

import torch
import transformers
from torch import nn

SIZES = {
    8: "head_dim d_kv d_head patch_size",
    32: "hidden_size n_embd d_model embed_dim dim embedding_size word_embed_proj_dim image_size "
    "moe_intermediate_size shared_expert_intermediate_size max_source_positions classifier_proj_size",
    48: "intermediate_size hidden_dim ffn_dim d_ff d_inner encoder_ffn_dim decoder_ffn_dim",
    64: "vocab_size decoder_vocab_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "rotary_dim num_experts num_local_experts sliding_window num_conv_pos_embeddings",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_key_value_heads num_experts_per_tok eos_token_id num_conv_pos_embedding_groups",
    1: "bos_token_id decoder_start_token_id",
    0: "pad_token_id mask_time_prob",
}
WAVES = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "resnet": {"hidden_sizes": [16, 32], "depths": [1, 1]},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "patch_size": 4},
    "swin": {"depths": [1, 2], "num_heads": [2, 2], "patch_size": 4, "window_size": 4},
    "segformer": {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4},
    "t5": {"decoder_start_token_id": 1},
    "wav2vec2": WAVES,
    "hubert": WAVES | {"ctc_loss_reduction": "mean"},
    "wavlm": WAVES,
}
FAMILIES = {
    "CausalLM": "gpt2 llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 opt falcon gpt_neox gptj "
    "mixtral qwen2_moe qwen3_moe bloom mpt gpt_neo mamba olmo2 stablelm starcoder2 gpt_bigcode granite "
    "cohere rwkv xglm codegen gpt_oss bart",
    "MaskedLM": "bert roberta distilbert albert electra deberta-v2 mpnet modernbert convbert",
    "SequenceClassification": "bert distilbert deberta-v2 modernbert xlnet llama gpt2",
    "TokenClassification": "bert qwen2",
    "QuestionAnswering": "bert",
    "Seq2SeqLM": "t5 bart marian pegasus",
    "CTC": "wav2vec2 hubert",
    "AudioClassification": "wavlm",
    "SpeechSeq2Seq": "whisper",
    "ImageClassification": "vit dinov2 resnet convnext swin beit",
    "SemanticSegmentation": "segformer",
}
PROJECTIONS, PROMPT = {"target_modules": ["q_proj", "v_proj"]}, {"num_virtual_tokens": 3}
METHODS = {
    "lora": ("Lora", PROJECTIONS),
    "dora": ("Lora", PROJECTIONS | {"use_dora": True}),
    "lora-embedding": ("Lora", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "adalora": ("AdaLora", PROJECTIONS | {"total_step": 10}),
    "ia3": ("IA3", {}),
    "loha": ("LoHa", PROJECTIONS),
    "lokr": ("LoKr", PROJECTIONS),
    "oft": ("OFT", PROJECTIONS | {"oft_block_size": 4}),
    "boft": ("BOFT", PROJECTIONS),
    "vera": ("Vera", PROJECTIONS | {"r": 8}),
    "vblora": ("VBLoRA", PROJECTIONS | {"vector_length": 8, "num_vectors": 8}),
    "fourierft": ("FourierFT", PROJECTIONS | {"n_frequency": 16}),
    "hra": ("HRA", PROJECTIONS),
    "miss": ("Miss", PROJECTIONS | {"r": 4}),
    "randlora": ("RandLora", PROJECTIONS | {"r": 4}),
    "road": ("Road", PROJECTIONS | {"group_size": 8}),
    "shira": ("Shira", PROJECTIONS | {"r": 2}),
    "c3a": ("C3A", PROJECTIONS | {"block_size": 8}),
    "ln-tuning": ("LNTuning", {}),
    "trainable-tokens": ("TrainableTokens", {"token_indices": list(range(3, 30))}),
    "prompt-tuning": ("PromptTuning", PROMPT),
    "prefix-tuning": ("PrefixTuning", PROMPT),
    "p-tuning": ("PromptEncoder", PROMPT | {"encoder_hidden_size": 8}),
}
NAMES = [f"{task}/{family}" for task, families in FAMILIES.items() for family in families.split()]
NAMES += [f"peft/{method}" for method in METHODS]


def build(name, **options):
    """The model of one of `NAMES`, and eight samples of unequal numbers of labels."""
    task, family = name.split("/")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if task == "peft":
            import peft

            (base, data), (kind, options) = build("CausalLM/llama"), METHODS[family]
            config = getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", **options)
            return peft.get_peft_model(base, config), data
        usual = transformers.AutoConfig.for_model(family).to_dict()
        sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in usual}
        calm = {key: 0.0 for key, value in usual.items() if "drop" in key and isinstance(value, float)}
        config = transformers.AutoConfig.for_model(family, **sizes | calm | OWN.get(family, {}) | options)
        model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        return model, [sample(task, length) for length in (8, 3, 5, 7, 2, 8, 4, 6)]


def sample(task, length):
    tokens, mask = torch.randint(3, 64, (8,)), (torch.arange(8) < length).long()
    text, label = {"input_ids": tokens * mask, "attention_mask": mask}, torch.tensor(length % 2)
    labels, pixels = tokens.masked_fill(mask == 0, -100), torch.randn(3, 32, 32)
    regions = torch.randint(2, (32, 32)).masked_fill(torch.arange(32) >= 4 * length, 255)
    return {
        "SequenceClassification": text | {"labels": label},
        "TokenClassification": text | {"labels": labels.clamp(max=1)},
        "QuestionAnswering": text | {"start_positions": label, "end_positions": torch.tensor(length - 1)},
        "CTC": {"input_values": torch.randn(200), "labels": labels},
        "AudioClassification": {"input_values": torch.randn(200), "labels": label},
        "SpeechSeq2Seq": {"input_features": torch.randn(80, 64), "labels": labels},
        "ImageClassification": {"pixel_values": pixels, "labels": label},
        "SemanticSegmentation": {"pixel_values": pixels, "labels": regions},
    }.get(task, text | {"labels": labels})
