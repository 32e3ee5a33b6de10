"""A tiny model of any architecture, from its default config with every size made small."""

import re
from contextlib import suppress
from copy import deepcopy

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 300
_MAX_PARAMETERS = 30e6
# The new value of each config key that matches a pattern. If several match, the last one counts.
_SIZES = {
    r"(?!type)(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?(hidden_size|embedding_size|embedding_dim)|d_model|n_embd|dim|emb_dim|embed_dim": 32,
    r"word_embed_proj_dim|d_embed": 32,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_\w+)?": 48,
    r"d_ff|dff|n_inner|d_inner|hidden_dim|dim_ff|feed_forward_size": 48,
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?": 2,
    r"(\w+_)?(attention_heads|key_value_heads|kv_heads)|n_heads?|num_heads": 2,
    r"(\w+_)?head_dim|d_kv|d_head|mamba_d_head|(attention_)?head_size|kv_channels|hidden_size_per_layer_input": 16,
    r"mamba_n_heads": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim|\w+_lora_rank|sliding_window": 8,
    r"(mamba_)?(d_state|chunk_size)|(ssm_)?state_size": 8,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|num_selected_experts": 2,
    r"n_groups?|topk_group|first_k_dense_replace|(encoder_|decoder_)?sparse_step": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"image_size": 32,
    r"patch_size": 8,
    r"num_mel_bins": 8,
    r"max_source_positions": 10,
}
_DROPOUT_KEYS = r"\w*(dropout|pdrop|drop_path|layerdrop|jitter|drop_rate|dropconnect)\w*"
# Some default configs leave these as None, and then do not run.
_REQUIRED_KEYS = r"vocab_size|head_dim|num_key_value_heads|\w*experts\w*"
_DECODER_SETTINGS = {"is_decoder": True, "add_cross_attention": True}
_TOKEN_IDS = {"pad": 0, "bos": 1, "eos": 2, "decoder_start": 1}
# For each attempt, a pattern for the keys that keep their default values.
_KEPT_KEYS_BY_ATTEMPT = [
    "",
    "layer",
    "head",
    "head|layer",
    "image|patch",
    "image|patch|head|hidden|dim",
    "head|hidden_size|dim|d_model|rank|state|group",
]


def tiny_models(model_class, model_type, start=None, **changes):
    """Yield several attempts at a small model. The caller has to find out which of them runs.

    `start` holds settings for the config before it is shrunk, and `changes` those for afterwards.
    """
    config_class = CONFIG_MAPPING[model_type]
    for kept_keys in _KEPT_KEYS_BY_ATTEMPT:
        with suppress(Exception):
            config = config_class(**shrink_settings(config_class(**deepcopy(start or {})), kept_keys) | changes)
            with torch.device("meta"):
                num_parameters = model_class._from_config(config).num_parameters()
            if num_parameters <= _MAX_PARAMETERS:
                yield build_with_noise(model_class, config)


def build_with_noise(model_class, config):
    """Return the model of `config`, with the same random weights each time."""
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32)
    with torch.no_grad():  # fresh biases and norms are all zeros and ones, which would hide a mix-up
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter) * 0.02)
    return model


def shrink_settings(config, kept_keys):
    """Return the settings that make `config` small and turn its dropout off."""
    settings = {}
    num_layers = getattr(config, "num_hidden_layers", None)
    for key, value in vars(config).items():
        size = _find_size(key)
        if isinstance(value, PreTrainedConfig):
            inner_settings = shrink_settings(value, kept_keys)
            if key == "decoder":
                inner_settings |= _DECODER_SETTINGS
            settings[key] = type(value)(**inner_settings).to_dict()
        elif kept_keys and re.search(kept_keys, key) and "vocab" not in key:
            continue
        elif size is not None and (type(value) is int or (value is None and re.fullmatch(_REQUIRED_KEYS, key))):
            settings[key] = size
        elif isinstance(value, float) and re.fullmatch(_DROPOUT_KEYS, key):
            settings[key] = 0.0
        elif key.removesuffix("_token_id") in _TOKEN_IDS:
            settings[key] = _TOKEN_IDS[key.removesuffix("_token_id")]
        elif re.fullmatch(r"\w+_token_(id|index)", key) and type(value) is int:
            settings[key] = VOCABULARY - 1 - value % 20
        elif key == "hidden_sizes" and value and "hidden" not in kept_keys:
            settings[key] = [8 * (index + 1) for index in range(len(value))]
        elif key == "depths":
            settings[key] = [min(depth, 2) for depth in value]
        elif isinstance(value, list | tuple) and len(value) == num_layers and "layer" in key:
            # Of a list with an entry for each layer, keep two entries that differ, if there are any.
            different = [entry for entry in value if entry != value[0]] or value
            settings[key] = [value[0], different[0]]
    if config.is_encoder_decoder:
        settings["decoder_start_token_id"] = _TOKEN_IDS["decoder_start"]
    return settings


def _find_size(key):
    for pattern, size in reversed(_SIZES.items()):
        if re.fullmatch(pattern, key):
            return size
    return None
