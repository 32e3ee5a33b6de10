"""The language codes with which NLLB, mBART and M2M100 mark their sources and targets."""

from typing import Any

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean, first_few

_TOKENIZER_ATTRIBUTES = {"data.source_lang": "src_lang", "data.target_lang": "tgt_lang"}
LANGUAGE_KEYS = tuple(_TOKENIZER_ATTRIBUTES)


def has_language_codes(tokenizer: Any) -> bool:
    """Return whether the tokenizer marks each text with its language."""
    return hasattr(tokenizer, "src_lang") and hasattr(tokenizer, "set_tgt_lang_special_tokens")


def set_language(tokenizer: Any, config: Config, key: str) -> str | None:
    """Give the tokenizer the language of the setting `key`, and return it. The exported tokenizer then has it too.

    If the setting is unset, the language is the one that the tokenizer was saved with, or None.
    """
    language = config.get(key)
    if language is None:
        return _find_saved_language(tokenizer, key) if has_language_codes(tokenizer) else None
    if not has_language_codes(tokenizer):
        raise ConfigError(
            f"{key} is set, but model={config.model} has no tokenizer with language codes. Leave it out. A model such "
            "as T5 is told the languages by data.prefix."
        )
    codes = _list_codes(tokenizer)
    if language not in codes:
        starts_alike = [code for code in codes if code.lower().startswith(language[:2].lower())]
        raise ConfigError(
            f"{key}={language} is not a language of model={config.model}.{did_you_mean(language, codes)} "
            f"Choose a code such as {first_few(starts_alike or list(codes), 8)}."
        )
    setattr(tokenizer, _TOKENIZER_ATTRIBUTES[key], language)
    return str(language)


def describe_missing_languages(tokenizer: Any, config: Config, keys: list[str]) -> str:
    """Return the message for text that the tokenizer would mark with a language that nobody chose."""
    return (
        f"model={config.model} marks each text with the code of its language. Set {' and '.join(keys)}, to a code "
        f"such as {first_few(list(_list_codes(tokenizer)), 5)}."
    )


def force_target_language(tokenizer: Any, config: Config) -> dict[str, Any]:
    """Return the settings of `generate` that make it write in the tokenizer's target language."""
    code_id = _list_codes(tokenizer).get(tokenizer.tgt_lang)
    target_ids = tokenizer(text_target="a")["input_ids"]
    if target_ids[-1] == code_id and not getattr(tokenizer, "legacy_behaviour", False):
        return {"decoder_start_token_id": code_id}  # mBART's decoder starts with the last token of the target
    if target_ids[0] != code_id:
        return {}
    forced_id = config.generate.forced_bos_token_id if config.generate else None
    if forced_id in (None, code_id):
        return {"forced_bos_token_id": code_id}
    raise ConfigError(
        f"generate.forced_bos_token_id={forced_id} is not the code of the target language, {tokenizer.tgt_lang}. "
        "Leave it out, and choose the language with data.target_lang."
    )


def _find_saved_language(tokenizer: Any, key: str) -> str | None:
    saved = tokenizer.init_kwargs
    # A tokenizer that is used with no target language takes its source language for one, and is saved so.
    if key == "data.target_lang" and saved.get("tgt_lang") == saved.get("src_lang"):
        return None
    language: str | None = saved.get(_TOKENIZER_ATTRIBUTES[key])
    return language


def _list_codes(tokenizer: Any) -> dict[str, int]:
    """Return the id of each language code. NLLB's tokenizer keeps no list, and takes any token that was added."""
    if hasattr(tokenizer, "lang_code_to_id"):
        return dict(tokenizer.lang_code_to_id)
    named_tokens = tokenizer.special_tokens_map.values()
    return {token: index for token, index in tokenizer.get_added_vocab().items() if token not in named_tokens}
