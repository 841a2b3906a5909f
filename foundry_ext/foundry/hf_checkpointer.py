"""Foundry's `hf_checkpointer`, for models that are sharded, split into stages or on XLA."""

import copy
from functools import cached_property
from typing import Any

import torch
from accelerate import init_empty_weights
from composer.core import State
from llmfoundry.callbacks import HuggingFaceCheckpointer
from llmfoundry.models.mpt import MPTConfig, MPTForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from foundry_ext.checkpoint.export.weights import Weights, live_weights
from foundry_ext.checkpoint.live_run import (
    base_model,
    config_for_inference,
    inner_model,
    model_class,
    plain_name,
)
from foundry_ext.parallel.ranks import Ranks


class HFCheckpointer(HuggingFaceCheckpointer):
    """Replaces only Foundry's gathering, which sees one pipeline stage and compiles per tensor on XLA."""

    @cached_property
    def _ranks(self) -> Ranks:
        return Ranks()

    def _get_hf_model(self, state: State) -> tuple[Any, Any]:
        self.last_checkpoint_batch = state.timestamp.batch
        tokenizer = state.model.tokenizer
        with live_weights(state.model, self._ranks) as weights:
            if weights is None:
                return None, tokenizer
            model = self._whole_model(state.model, weights)
        model, tokenizer = self.transform_model_and_tokenizer(model, tokenizer)
        if self.pretrained_model_name is not None:
            model.name_or_path = self.pretrained_model_name
            for adapter in getattr(model, "peft_config", {}).values():
                adapter.base_model_name_or_path = self.pretrained_model_name
        return model, tokenizer

    def _whole_model(self, wrapper: torch.nn.Module, weights: Weights) -> Any:
        original, adapted = base_model(wrapper), inner_model(wrapper)
        if isinstance(original, MPTForCausalLM):  # so that its code is saved with it, as Foundry does
            CONFIG_MAPPING._extra_content["mpt"] = MPTConfig
            MPTConfig.register_for_auto_class()
            MPTForCausalLM.register_for_auto_class("AutoModelForCausalLM")
        with init_empty_weights(include_buffers=False):
            config = self.transform_config(config_for_inference(original.config))
            config._attn_implementation = "eager"  # Transformers refuses some backends at construction.
            model = model_class(original)(config)
            if original.generation_config is not None:
                model.generation_config = config_for_inference(original.generation_config)
            if adapted is not original:
                from peft import PeftType

                adapter = copy.deepcopy(adapted.peft_config[adapted.active_adapter])
                adapter.peft_type = PeftType(adapter.peft_type)  # Foundry leaves a string here.
                model = model_class(adapted)(model, adapter)
        tensors = {}
        for weight in {weights[plain_name(key)] for key in model.state_dict()}:
            tensors[id(weight)] = weight.load().to(
                self.dtype if weight.dtype.is_floating_point else weight.dtype
            )
        model.load_state_dict(
            {key: tensors[id(weights[plain_name(key)])] for key in model.state_dict()}, assign=True
        )
        return model
