"""Makes a model's config and generation config agree with the tokenizer on special tokens."""

from collections.abc import Collection, Mapping

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from foundry_ext.errors import ConfigError
from foundry_ext.models.configs import stack_configs

_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
Ids = int | list[int] | None


def rows_needed(tokenizer: PreTrainedTokenizerBase, unused_tokens: Collection[str]) -> int:
    rows = len(tokenizer)
    while unused_tokens and tokenizer.convert_ids_to_tokens(rows - 1) in unused_tokens:
        rows -= 1
    return rows


def with_id_fields(config: PreTrainedConfig) -> PreTrainedConfig:
    """Add the special tokens' fields that the family doesn't declare, in place."""
    for name in _IDS:
        is_needed = config.is_encoder_decoder or name != "decoder_start_token_id"
        if is_needed and getattr(config, name, None) is None:
            # T5Gemma keeps them in its decoder's config, and starts the decoder with BOS.
            decoder = vars(config).get("decoder")
            setattr(config, name, getattr(decoder, name.replace("decoder_start", "bos"), None))
    return config


def take_ids(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """For a flavor, which knows no tokenizer."""
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    config.pad_token_id = _padding_row(config, tokenizer)
    if stack_configs(config):
        has_bos = tokenizer.bos_token_id is not None
        config.decoder_start_token_id = tokenizer.bos_token_id if has_bos else tokenizer.eos_token_id
    elif config.is_encoder_decoder:
        config.decoder_start_token_id = config.pad_token_id


def replace_stale_ids(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """For a published config, which may be used with another tokenizer or other special tokens.

    The token that starts an encoder-decoder's output stays: the weights have learnt it.
    """
    special = _special_ids(tokenizer)
    config.eos_token_id = _stop_ids(config.eos_token_id, tokenizer)
    if tokenizer.bos_token_id is not None or config.bos_token_id not in special:
        config.bos_token_id = tokenizer.bos_token_id
    pad = tokenizer.pad_token_id
    if config.pad_token_id not in (None, *(special if pad is None else [pad])):
        config.pad_token_id = _padding_row(config, tokenizer)
    if config.is_encoder_decoder and config.decoder_start_token_id is None:
        config.decoder_start_token_id = (
            tokenizer.eos_token_id if stack_configs(config) else config.pad_token_id
        )


def share_vocabulary(config: PreTrainedConfig) -> None:
    """Bring the further copies that some families keep of its size and its special tokens up to date."""
    if config.model_type == "gemma4_text":
        config.vocab_size_per_layer_input = config.vocab_size
    for stack in stack_configs(config).values():
        if config.pad_token_id in (None, config.decoder_start_token_id):
            raise ConfigError(
                "T5Gemma needs a pad token that differs from the token that starts its decoder. Set "
                "tokenizer.kwargs.pad_token to a token that no text has, such as <pad>."
            )
        stack.vocab_size, stack.pad_token_id = config.vocab_size, config.pad_token_id
        stack.bos_token_id, stack.eos_token_id = config.decoder_start_token_id, config.eos_token_id


def agree_on_generation(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, overrides: Mapping[str, object]
) -> None:
    """The generation config follows `config_overrides` first, then the tokenizer."""
    config, generation = model.config, model.generation_config
    if generation is None:
        return
    if tokenizer is not None:
        generation.eos_token_id = _stop_ids(generation.eos_token_id, tokenizer)
        generation.bos_token_id = config.bos_token_id
        pads = (tokenizer.pad_token_id, config.pad_token_id, generation.pad_token_id)
        generation.pad_token_id = next((pad for pad in pads if pad in _special_ids(tokenizer)), None)
        if config.pad_token_id is None and "pad_token_id" not in overrides:
            config.pad_token_id = _padding_row(config, tokenizer)
    if config.is_encoder_decoder:
        generation.decoder_start_token_id = config.decoder_start_token_id
    for name in _IDS:
        if name in overrides:
            setattr(generation, name, overrides[name])


def _padding_row(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int | None:
    pad = tokenizer.pad_token_id
    if config.is_encoder_decoder:
        return tokenizer.eos_token_id if pad is None else pad
    # A decoder never trains its padding row, so that row must not be a real token's.
    return None if pad in (tokenizer.eos_token_id, tokenizer.bos_token_id) else pad


def _stop_ids(old: Ids, tokenizer: PreTrainedTokenizerBase) -> Ids:
    """The tokenizer's end token. A chat model's other ends stay, as does one that the tokenizer appends."""
    eos = tokenizer.eos_token_id
    listed = old if isinstance(old, list) else [old]
    if eos is None or eos in listed:
        return old
    still_ends = _special_ids(tokenizer) if isinstance(old, list) else tokenizer("a")["input_ids"][1:][-1:]
    kept = [each for each in listed if each in still_ends and each in _special_ids(tokenizer)]
    return [eos, *kept] if kept else eos


def _special_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | set(tokenizer.all_special_ids)
