"""Finds the TrainSpec for a config's model, and builds the model through it."""

import copy
import warnings
from typing import Any

from llmfoundry import registry
from llmfoundry.utils.builders import build_composer_model
from transformers.utils import is_flash_attn_2_available

from foundry_ext.config import RunConfig
from foundry_ext.config.model import ModelOptions
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.models import hub
from foundry_ext.models.hf_config import find_flavor
from foundry_ext.spec import BaseModelArgs, TrainSpec, spec_for_model_type, train_specs


class FoundryModel:
    """Lets any model in Foundry's registry stand as a TrainSpec's class."""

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
        if name == "hf_causal_lm":
            options.setdefault("trust_remote_code", False)
        if not is_flash_attn_2_available() and (replaced := _do_without_flash_attn(name, options)):
            warnings.warn(
                f"flash-attn needs a GPU and its package, so this run uses {replaced}.", stacklevel=2
            )
        dtype = options.pop("master_weights_dtype", None)
        return build_composer_model(name, options, args.tokenizer, master_weights_dtype=dtype)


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


def find_spec(config: RunConfig) -> TrainSpec:
    name = config.model["name"]
    specs = train_specs()
    if spec := specs.get("hf_t5" if name == "ext_hf_t5" else name):
        return spec
    if name == "hf_causal_lm":
        source = ("pretrained_model_name_or_path", "trust_remote_code", "use_auth_token")
        options = ModelOptions.parse({key: config.model[key] for key in source if key in config.model})
        if options.pretrained_model_name_or_path is None:
            raise ConfigError("hf_causal_lm needs model.pretrained_model_name_or_path.")
        hf_config = hub.load_config(options)
        if not hf_config.is_encoder_decoder and (spec := spec_for_model_type(hf_config.model_type)):
            return spec
    if name not in registry.models:
        known = [*specs, *registry.models.get_all()]
        raise ConfigError(
            f"model.name '{name}' is neither a TrainSpec nor a Foundry model.{nearest_hint(name, known)}"
        )
    return TrainSpec(name=name, cls=FoundryModel, pipelining_fn=None)


def model_args(spec: TrainSpec, config: RunConfig, tokenizer: Any) -> BaseModelArgs:
    flavor = config.model.get("flavor")
    args = copy.deepcopy(find_flavor(flavor, spec.config)) if flavor is not None else BaseModelArgs()
    args.update_from_config(config, tokenizer)
    return args


def build_model(config: RunConfig, tokenizer: Any) -> Any:
    spec = find_spec(config)
    return spec.cls.from_model_args(model_args(spec, config, tokenizer))
