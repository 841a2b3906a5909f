"""What an export needs, from the file that a plain `composer.Trainer` saved of one of our wrappers."""

import json

from transformers.models.auto import modeling_auto

from foundry_ext.checkpoint.export.weights import Weight, Weights
from foundry_ext.checkpoint.live_run import ADAPTER_CONFIG, CONFIG
from foundry_ext.checkpoint.load.composer_format import open_composer
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.config.keys import Block
from foundry_ext.data.tokenizer_saving import portable_tokenizer_files
from foundry_ext.errors import CheckpointError


def open_plain_checkpoint(store: Store) -> tuple[Weights, dict[str, bytes], Block]:
    """Its weights, its config and tokenizer files, and what is known of its run's config."""
    state = open_composer(store, trust_pickle=False).state
    described = state.get("integrations", {}).get("huggingface", {})
    files = {name: file["content"] for name, file in described.get("model", {}).items()}
    config = files.get("config", {})
    classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if config.get("is_encoder_decoder"):
        classes = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    # transformers 4 had other names for some weights, which only a run's loading converts.
    if config.get("model_type") not in classes or config["transformers_version"].startswith("4."):
        raise CheckpointError(
            f"{store.uri()} was not written by foundry_ext, or by a Trainer of one of its wrappers as one "
            "file. Train with it as load_path and only_composer_checkpoint: true, then export that run."
        )
    contents = {name: file["content"] for name, file in described["tokenizer"].items()}
    contents[CONFIG] = config | {"architectures": [classes[config["model_type"]]], "use_cache": True}
    model = {}
    if "peft_config" in files:
        contents[ADAPTER_CONFIG] = files["peft_config"]
        model["pretrained_model_name_or_path"] = files["peft_config"]["base_model_name_or_path"] or None
    assets = {name: _file_bytes(name, content) for name, content in contents.items()}

    weights: Weights = {}
    by_memory: dict[int, Weight] = {}  # A tied weight's names share theirs.
    for name, tensor in state["model"].items():
        weight = Weight(tensor.shape, tensor.dtype, tensor.clone)
        weights[name] = by_memory.setdefault(tensor.data_ptr(), weight)
    return weights, portable_tokenizer_files(assets), {"model": model, "run_name": state.get("run_name")}


def _file_bytes(name: str, content: object) -> bytes:
    """Composer keeps JSON parsed, a .txt file as its lines, and others as text or bytes."""
    if name.endswith(".json"):
        content = json.dumps(content)
    elif isinstance(content, list):
        content = "\n".join(content)
    return content if isinstance(content, bytes) else str(content).encode()
