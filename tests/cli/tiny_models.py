"""A tiny transformers model of any type, with random weights."""

import copy

import torch
import transformers

# Every size differs from the others, so that cutting the wrong dimension cannot pass. The MLPs'
# sizes do not divide by four, and four ranks need copies of the two key/value heads.
TEXT = {
    "vocab_size": 67,
    "hidden_size": 64,
    "intermediate_size": 42,
    "intermediate_size_mlp": 38,
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 26,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WIDE_HEADS = {"head_dim": 12}
BIASES = {"attention_bias": True}
GPT = {"vocab_size": 67, "n_embd": 64, "n_head": 8, "n_layer": 3, "n_inner": 42, "n_positions": 64}
GPT |= {"bos_token_id": 1, "eos_token_id": 2}
ROUTED = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
LATENT = ROUTED | {"num_key_value_heads": 8, "q_lora_rank": 20, "kv_lora_rank": 14}
LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 12}
GEMMA4 = WIDE_HEADS | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_key_value_heads": 4,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "vocab_size_per_layer_input": 67,
    "hidden_size_per_layer_input": 10,
}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "top_k_experts": 2}
LLAMA4 = WIDE_HEADS | {"interleave_moe_layer_step": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
MROPE_TEXT = TEXT | MROPE | {"head_dim": 8}

VISION = {"hidden_size": 48, "intermediate_size": 30, "patch_size": 4}
VIT = VISION | {"num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 16}
QWEN_VIT = VISION | {"depth": 2, "num_heads": 4, "out_hidden_size": 64}
QWEN2_VIT = QWEN_VIT | {"embed_dim": 48, "hidden_size": 64}
QWEN25_VIT = QWEN_VIT | {"fullatt_block_indexes": [1], "window_size": 8}
QWEN3_VIT = QWEN_VIT | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
AUDIO = {"num_mel_bins": 8, "encoder_layers": 2, "encoder_attention_heads": 4, "d_model": 40}
AUDIO |= {"encoder_ffn_dim": 18, "output_dim": 64, "downsample_hidden_size": 4}
THINKER25 = {"text_config": MROPE_TEXT, "vision_config": QWEN25_VIT, "audio_config": AUDIO}
THINKER3 = THINKER25 | {"vision_config": QWEN3_VIT}
THINKER3 |= {"vision_start_token_id": 3}
TALKER = MROPE_TEXT | {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}

# What each type needs beside `TEXT`. A list gives several models of one type.
TEXT_MODELS = {
    "llama": [BIASES | {"mlp_bias": True}, WIDE_HEADS | {"tie_word_embeddings": True}],
    "mistral": WIDE_HEADS,
    "ministral": WIDE_HEADS,
    "ministral3": WIDE_HEADS,
    "mixtral": WIDE_HEADS,
    "qwen3": WIDE_HEADS,
    "qwen3_moe": WIDE_HEADS | {"mlp_only_layers": [0]},
    "gemma": WIDE_HEADS,
    "gemma2": WIDE_HEADS,
    "gemma3_text": WIDE_HEADS,
    "gemma4_text": [GEMMA4_MOE, GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}],
    "glm": WIDE_HEADS,
    "glm4": WIDE_HEADS,
    "glm4_moe": WIDE_HEADS | ROUTED | BIASES | {"use_qk_norm": True},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT,
    "gpt_oss": WIDE_HEADS | {"intermediate_size": 44},
    "llama4_text": LLAMA4,
}
OTHER_MODELS = {
    "gpt2": GPT,
    "gpt_bigcode": [GPT, GPT | {"multi_query": False}],
    "llava": {"text_config": TEXT, "vision_config": VIT | {"model_type": "clip_vision_model"}},
    "mistral3": {
        "text_config": TEXT | WIDE_HEADS | {"model_type": "mistral"},
        "vision_config": VIT | {"model_type": "pixtral", "head_dim": 12},
    },
    "gemma3": {
        "text_config": TEXT | WIDE_HEADS,
        "vision_config": VIT | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": TEXT | GEMMA4_MOE,
        "vision_config": VIT
        | {"num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 16}
        | {"pooling_kernel_size": 2, "use_clipped_linears": True},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"output_proj_dims": 8, "subsampling_conv_channels": [4, 4]},
    },
    "llama4": {
        "text_config": TEXT | LLAMA4,
        "vision_config": VIT
        | {"intermediate_size": 192, "vision_output_dim": 20}
        | {"projector_input_dim": 20, "projector_output_dim": 20},
    },
    "qwen2_vl": {"text_config": MROPE_TEXT, "vision_config": QWEN2_VIT},
    "qwen2_5_vl": {"text_config": MROPE_TEXT, "vision_config": QWEN25_VIT},
    "qwen3_vl": {"text_config": MROPE_TEXT, "vision_config": QWEN3_VIT},
    "qwen3_vl_moe": {"text_config": MROPE_TEXT, "vision_config": QWEN3_VIT},
    "qwen2_5_omni": {
        "thinker_config": THINKER25,
        "talker_config": TALKER | {"embedding_size": 64},
        "token2wav_config": {
            "dit_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            | {"head_dim": 8, "emb_dim": 8, "num_embeds": 8, "enc_channels": [8, 8, 8, 8, 24]},
            "bigvgan_config": {"upsample_initial_channel": 8, "resblock_kernel_sizes": [3]}
            | {"upsample_rates": [2], "upsample_kernel_sizes": [4]},
        },
    },
    "qwen3_omni_moe": {
        "thinker_config": THINKER3,
        "talker_config": {
            "text_config": TALKER | {"num_experts": 6, "num_local_experts": 6},
            "code_predictor_config": TALKER | {"num_key_value_heads": 4, "num_code_groups": 3},
            "num_code_groups": 3,
            "thinker_hidden_size": 64,
            "spatial_merge_size": 2,
        },
        "code2wav_config": {"codebook_size": 8, "hidden_size": 16, "intermediate_size": 8}
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
        | {"num_quantizers": 2, "upsample_rates": [2], "upsampling_ratios": [2], "decoder_dim": 8},
    },
}


def tiny_settings(model_type):
    """The configurations to test for a type. One that is not listed gets those of a text model."""
    found = OTHER_MODELS.get(model_type, TEXT_MODELS.get(model_type, {}))
    base = {} if model_type in OTHER_MODELS else TEXT
    return [base | one for one in (found if isinstance(found, list) else [found])]


def tiny_model(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    if "omni" in model_type:
        maker = transformers.AutoModelForTextToWaveform
    elif "vision_config" in settings:
        maker = transformers.AutoModelForImageTextToText
    else:
        maker = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = maker.from_config(config, experts_implementation="eager").eval()
    for name, one in model.named_parameters():  # Biases start as zeros, and norms as ones.
        one.data.normal_(1 if "norm" in name or "ln_" in name else 0, 0.15)
    return model


def run_towers(model):
    """The outputs of the vision and audio towers, on inputs of the form that each takes."""
    random = torch.Generator().manual_seed(1)
    kind = model.config.model_type

    def values(*shape):
        return torch.randn(shape, generator=random)

    if kind.startswith("qwen"):
        owner = getattr(model, "thinker", model)
        yield owner.model.visual(values(16, 3 * 2 * 4 * 4), torch.tensor([[1, 4, 4]]))
        if "omni" in kind:
            yield owner.get_audio_features(values(1, 8, 24), torch.ones(1, 24, dtype=torch.long))
            yield model.talker.model(inputs_embeds=values(1, 5, 32), use_cache=False)
        if kind == "qwen3_omni_moe":
            yield model.talker.code_predictor.model(inputs_embeds=values(1, 5, 32), use_cache=False)
    elif kind == "gemma4":
        positions = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
        yield model.model.vision_tower(values(1, 16, 3 * 4 * 4), positions)
    else:
        tower = model.vision_model if kind == "llama4" else model.model.vision_tower
        yield tower(values(1, 3, 16, 16))


def run_language_model(model):
    tokens = torch.arange(3, 67, 3)[None]  # They lie in every rank's part of the vocabulary.
    return getattr(model, "thinker", model)(input_ids=tokens, use_cache=False).logits


def run_model(model):
    has_towers = "vision_config" in model.config or hasattr(model, "thinker")
    towers = run_towers(model) if has_towers else []
    return [run_language_model(model), *(one.last_hidden_state for one in towers)]
