"""Tiny models with random weights, and rows for them."""

import json
from pydoc_data.topics import topics

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

VOCABULARY = 300
POSITIONS = 320
END = 0
"""The id of the one special token, which begins, ends and pads a text."""
TEXT = "\n".join(topics.values())
"""English text that comes with Python."""

_GPT2 = {"n_embd": 16, "n_layer": 4, "n_head": 2, "n_positions": POSITIONS}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_COMMON = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": POSITIONS}
_LLAMA = _COMMON | {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
_BART = {"d_model": 16, "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "dropout": 0.0}

ARCHITECTURES = {
    "gpt2": ("gpt2", _GPT2 | _NO_DROPOUT),
    "llama": ("llama", _LLAMA | {"num_hidden_layers": 4}),
    "gpt2-dropout": ("gpt2", _GPT2),
    "llama-dropout": ("llama", _LLAMA | {"num_hidden_layers": 4, "attention_dropout": 0.2}),
    "qwen3": ("qwen3", _LLAMA | {"tie_word_embeddings": True}),
    "gemma2": ("gemma2", _LLAMA | {"final_logit_softcapping": 0.5, "sliding_window": 4}),
    "granite": ("granite", _LLAMA | {"logits_scaling": 4.0, "embedding_multiplier": 3.0}),
    "cohere": ("cohere", _LLAMA),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "phi": ("phi", _COMMON | {"intermediate_size": 32}),
    "gpt_neox": ("gpt_neox", _COMMON | {"intermediate_size": 32}),
    "opt": ("opt", _COMMON | {"ffn_dim": 32, "word_embed_proj_dim": 8, "dropout": 0.0}),
    "bloom": ("bloom", {"hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "mamba": ("mamba", {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "bart": ("bart", _BART | {"max_position_embeddings": POSITIONS}),
    "bert": (
        "bert",
        _COMMON
        | {
            "intermediate_size": 32,
            "is_decoder": True,
            "hidden_dropout_prob": 0.0,
            "attention_probs_dropout_prob": 0.0,
        },
    ),
}


def build(name, **changes):
    """Return the causal language model `ARCHITECTURES[name]`, with `changes` to its config."""
    model_type, settings = ARCHITECTURES[name]
    defaults = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    if model_type == "gpt2":
        defaults["pad_token_id"] = None
    config = AutoConfig.for_model(model_type, **(defaults | settings | changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # fresh biases and norms are all zeros and ones, which would hide a mix-up
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model


def build_t5():
    """Return a tiny T5 without dropout."""
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    torch.manual_seed(0)
    return T5ForConditionalGeneration(T5Config(vocab_size=VOCABULARY, decoder_start_token_id=END, **sizes))


def tokenizer(prefix_space=False):
    """Return a tokenizer like GPT-2's, or with `prefix_space` one that marks the start of a text like Llama 2's."""
    backend = Tokenizer(models.BPE())
    if prefix_space:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
        alphabet = []
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<end>"], initial_alphabet=alphabet)
    backend.train_from_iterator([TEXT[:30_000]], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")


def ragged_rows(count, seed=0, shortest=2, longest=24):
    """Return rows of random tokens, with random lengths."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(shortest, longest + 1, count)
    return [{"input_ids": rng.integers(1, VOCABULARY, length).tolist()} for length in lengths]


def task_rows(task, count, seed=0, shortest=4, longest=24):
    """Return rows of random lengths with the labels of `task`. They end with token 2, and hold no other special one."""
    rng = np.random.default_rng(seed)
    rows = []
    for length in rng.integers(shortest, longest + 1, count):
        ids = np.append(rng.integers(5, VOCABULARY - 30, length - 1), 2)
        labels_by_task = {
            "causal_lm": {},
            "masked_lm": {"labels": np.where(np.arange(length) % 3 == 1, ids + 1, -100).tolist()},
            "seq2seq": {"labels": [*rng.integers(5, VOCABULARY - 30, rng.integers(2, 9)).tolist(), 2]},
            "classification": {"label": int(rng.integers(2))},
        }
        rows.append({"input_ids": ids.tolist()} | labels_by_task[task])
    return rows


def write_rows(path, rows):
    """Write `rows` to a JSON Lines file, and return its path as a string."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
