"""A tiny model of each of transformers' causal families, whose windows are shorter than a test's text."""

import torch
import transformers
from training.families import SIZES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MORE = {
    2: "n_group topk_group moe_topk moe_k top_k_experts num_experts_per_token mamba_n_groups n_groups "
    "linear_num_key_heads index_n_heads num_kv_heads depth num_key_value_groups",
    4: "n_routed_experts moe_num_experts window_size attention_chunk_size sliding_window_size "
    "qk_rope_head_dim qk_nope_head_dim linear_num_value_heads chunk_size mamba_chunk_size index_topk "
    "attention_window_size",
    8: "kv_channels v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim state_size "
    "mamba_d_state ssm_state_size index_head_dim mamba_n_heads mamba_d_head mamba_num_heads mamba_head_dim "
    "global_head_dim hidden_size_per_layer_input dim_head attention_head_dim",
    32: "hidden_size_global shared_experts_intermediate_size "
    "emb_dim lru_width ffn_hidden_size expert_ffn_hidden_size shared_intermediate_size "
    "intermediate_size_mlp moe_shared_expert_intermediate_size attention_hidden_size dense_intermediate_size",
    64: "unpadded_vocab_size vocab_size_per_layer_input mamba_d_ssm",
}
USUAL = {key: size for table in (SIZES, MORE) for size, keys in table.items() for key in keys.split()}
USUAL |= {"is_decoder": True, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
HYBRID = ["linear_attention", "full_attention"]
ZAMBA = {"layers_block_type": ["linear_attention", "hybrid", "hybrid"], "num_hidden_layers": 3}
ZAMBA |= {"attention_hidden_size": 64, "attention_head_dim": 16, "mamba_dt_rank": 4}
OWN = {
    "bailing_hybrid": {"num_expert_group": 1, "linear_head_dim": 8, "linear_num_heads": 2},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "num_hidden_layers": 2},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        }
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "dory": {"layer_types": None, "num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1}
    | {"n_recurrent_layers": 2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 8},
    "gemma3n_text": {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 8},
    "xlm": {"mask_token_id": 63},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA | {"hybrid_layer_ids": [1, 2], "mamba_headdim": 8, "kv_channels": 8},
    "zaya": {"num_experts_per_tok": 1},
}
LEFT_OUT = {
    *("gemma4_assistant", "gemma4_unified_assistant"),  # They generate only as another model's assistant.
    *("musicgen", "musicgen_melody"),  # AutoModelForCausalLM cannot build them.
    *("gemma3n", "dots3_note"),  # Their text models are here, without the towers for images and sound.
}
NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - LEFT_OUT)


def shrunk(config):
    """The arguments that make a configuration like this one tiny. Each kind of layer that it has stays."""
    usual = config.to_dict()
    options = {key: size for key, size in USUAL.items() if key in usual}
    if "kv_lora_rank" in usual:  # Latent attention has keys for every head, and rotates part of each.
        options |= {"num_key_value_heads": 4} | ({"head_dim": 4} if "head_dim" in usual else {})
    lists = [key for key in ("layer_types", "mlp_layer_types", "layers_block_type") if usual.get(key)]
    count = max([2, *(len(set(usual[key])) for key in lists)])
    for key in lists:
        if not isinstance(getattr(type(config), key, None), property):
            options[key] = (list(dict.fromkeys(usual[key])) * count)[:count]
            options["num_hidden_layers"] = count
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            options[key] = shrunk(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
    return options | OWN.get(config.model_type, {})


def build(family):
    """Its weights are large, or every token would repeat the one before."""
    config = transformers.AutoConfig.for_model(family, **shrunk(transformers.AutoConfig.for_model(family)))
    with torch.device("meta"):
        size = sum(p.numel() for p in transformers.AutoModelForCausalLM.from_config(config).parameters())
    assert size < 2e7, f"{family} is not tiny"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and "A_log" not in name:
                parameter.normal_(0, 0.2)
    return model


def prompts():
    ids = torch.randint(3, 60, (3, 7), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(7) >= torch.tensor([[0], [2], [5]])).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


OPTIONS = {"do_sample": False, "max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}
