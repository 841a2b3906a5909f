"""The small files that transformers needs beside the weights: configs and the tokenizer."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from foundry_ext.checkpoint.names import base_model, inner_model, model_class

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"


def model_assets(wrapper: nn.Module) -> dict[str, bytes]:
    """File contents by name. Empty if there is no transformers model inside `wrapper`."""
    model = base_model(wrapper)
    if not isinstance(model, PreTrainedModel):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        config = config_for_inference(model.config)
        config.architectures = [model_class(model).__name__]
        config._attn_implementation_autoset = False  # or whoever loads it would get no choice of backend
        if model_class(model).__module__.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME):
            custom_object_save(model_class(model), folder)  # trust_remote_code: it can't load without
        config.save_pretrained(folder)
        if model.can_generate() and model.generation_config is not None:
            # Not save_pretrained, which refuses the harmless inconsistencies of many published configs.
            config_for_inference(model.generation_config).to_json_file(Path(folder, "generation_config.json"))
        if (tokenizer := getattr(wrapper, "tokenizer", None)) is not None:
            tokenizer.save_pretrained(folder)
        if (adapted := inner_model(wrapper)) is not model:
            adapted.peft_config[adapted.active_adapter].save_pretrained(folder)
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def config_for_inference(config: Any) -> Any:
    """A copy with the key-value cache, which training turns off, turned on again."""
    config = copy.deepcopy(config)
    if hasattr(config, "use_cache"):
        config.use_cache = True
    return config
