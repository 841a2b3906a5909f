"""Build the models in Foundry's registry."""

import warnings
from typing import Any

from accelerate import init_empty_weights
from llmfoundry.utils.builders import build_composer_model
from transformers.utils import is_flash_attn_2_available

from foundry_ext.errors import ConfigError
from foundry_ext.foundry import shims  # noqa: F401
from foundry_ext.spec import BaseModelArgs

_OUR_OPTIONS = ("revision", "flavor", "mimetic_init", "z_loss", "flash_attn", "adapt_vocab_for_denoising")


class FoundryModel:
    """Lets any model in Foundry's registry stand as a TrainSpec's class."""

    weightless = staticmethod(init_empty_weights)  # the context in which it builds without allocating

    @classmethod
    def from_model_args(cls, args: BaseModelArgs) -> Any:
        options = dict(args.options)
        name = options.pop("name")
        if options.get("init_device", "cpu") != "cpu":
            warnings.warn(
                f"model.init_device: {options['init_device']} needs one of our wrappers. "
                f"Each rank builds the whole of {name} on the CPU before it is sharded.",
                stacklevel=2,
            )
            options["init_device"] = "cpu"
        _refuse_our_options(name, options)
        if name == "hf_causal_lm":
            options.setdefault("trust_remote_code", False)
        if not is_flash_attn_2_available() and (replaced := _do_without_flash_attn(name, options)):
            warnings.warn(
                f"flash-attn needs a GPU and its package, so this run uses {replaced}.", stacklevel=2
            )
        dtype = options.pop("master_weights_dtype", None)
        return build_composer_model(name, options, args.tokenizer, master_weights_dtype=dtype)


def _refuse_our_options(name: str, options: dict[str, Any]) -> None:
    """Foundry's `hf_causal_lm` would fail on them with a TypeError, and MPT would ignore them in silence."""
    if name not in ("hf_causal_lm", "mpt_causal_lm"):  # A plugin's model may have options of these names.
        return
    given = [f"model.{key}" for key in _OUR_OPTIONS if options.pop(key, None)]
    if given:
        raise ConfigError(
            f"Foundry's {name} takes no {', '.join(given)}. Remove that, or use model.name: hf_decoder."
        )


def _do_without_flash_attn(name: str, options: dict[str, Any]) -> str:
    """Change the settings, defaults included, that make Foundry's models raise without it, and say which."""
    replaced = []
    if name == "mpt_causal_lm":
        attention = options["attn_config"] = dict(options.get("attn_config") or {})
        if attention.get("attn_impl", "flash") == "flash":
            attention["attn_impl"] = "torch"
            replaced.append("attn_impl: torch")
        if options.get("loss_fn", "fused_crossentropy") == "fused_crossentropy":
            options["loss_fn"] = "torch_crossentropy"
            replaced.append("loss_fn: torch_crossentropy")
    elif options.get("use_flash_attention_2") or options.get("attn_implementation") == "flash_attention_2":
        options.update(use_flash_attention_2=False, attn_implementation="eager")
        replaced.append("attn_implementation: eager")
    return " and ".join(replaced)
