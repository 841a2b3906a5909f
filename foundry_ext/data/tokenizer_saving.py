"""Save a tokenizer without secrets, so that transformers 4.51 and 5 both load it with the same ids."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from foundry_ext.config import without_secrets
from foundry_ext.redaction import is_secret

_CONFIG, _RULES = "tokenizer_config.json", "tokenizer.json"
# These say how the tokenizer was loaded, not what it is.
_NOT_SAVED = (
    *("backend", "is_local", "local_files_only", "model_specific_special_tokens", "from_slow"),
    *("cache_dir", "proxies", "revision", "trust_remote_code", "vocab_file"),
)


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: str | Path) -> None:
    """Use this in place of `tokenizer.save_pretrained(folder)`."""
    paths = [Path(path) for path in tokenizer.save_pretrained(folder, save_jinja_files=False) if path]
    files = {path.name: path.read_bytes() for path in paths if path.name in (_CONFIG, _RULES)}
    Path(folder, _CONFIG).write_bytes(portable_tokenizer_files(files)[_CONFIG])
    # transformers leaves the SentencePiece model out, and converters such as llama.cpp's need it.
    model = Path(getattr(tokenizer, "vocab_file", None) or "")
    if tokenizer.is_fast and model.suffix == ".model" and model.is_file():
        name = model.name if model.name == "tokenizer.model" else "spiece.model"
        shutil.copyfile(model, Path(folder, name))


def portable_tokenizer_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files by name, with the config as `save_tokenizer` writes it, whichever release saved them."""
    if _CONFIG not in files:
        return dict(files)
    saved = json.loads(files[_CONFIG])
    settings = {
        key: value for key, value in saved.items() if key not in _NOT_SAVED and not is_secret(key, value)
    }
    # A token's spelling or a template may look like a secret, and must stay as it is.
    others = {key: value for key, value in settings.items() if "_token" not in key and key != "chat_template"}
    settings |= without_secrets(others)
    # 4.51 reads `extra_special_tokens` as tokens with names of their own, and fails on a list.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    named = [key for key in saved.get("model_specific_special_tokens", ()) if key in settings]
    # An empty one would hide `additional_special_tokens` from 5.17.
    named_tokens = settings.pop("extra_special_tokens", None) or {key: settings[key] for key in named}
    if named_tokens:
        settings["extra_special_tokens"] = named_tokens
    if _RULES in files and "auto_map" not in settings:
        # The one class that takes tokenizer.json as it is. 4.51's would change the other two settings.
        pre_tokenizer = json.loads(files[_RULES])["pre_tokenizer"] or {}
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if "add_prefix_space" in pre_tokenizer:
            settings["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    text = json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n"
    return {**files, _CONFIG: text.encode()}
