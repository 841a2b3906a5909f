"""An export's README.md, which the model hub shows as its model card."""

import contextlib
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import yaml

from foundry_ext.checkpoint.live_run import ADAPTER_CONFIG
from foundry_ext.config import without_secrets
from foundry_ext.config.keys import Block, walk
from foundry_ext.config.sections import ModelSection

CARD = "README.md"
_SECTIONS = ("model", "tokenizer", "train_loader", "optimizer", "scheduler", "algorithms")
_SETTINGS = (*_SECTIONS, "max_seq_len", "global_train_batch_size", "max_duration", "precision", "seed")
_OBJECTIVES = {"text": "next-token prediction", "text_denoising": "denoising", "finetuning": "fine-tuning"}
_SOURCE_KEYS = {"path", "hf_name", "local", "remote"}
_HUB_KEYS = ("pretrained_model_name_or_path", "pretrained_lora_id_or_path", "hf_name", "name")
_TEMPLATE = """---
{metadata}---

# {title}

{facts}

## Loading

```python
import {libraries}

name = "."  # this folder, or its name on the hub
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
{load}
```

## Settings

```yaml
{settings}```
"""


def run_facts(metrics: Path, step: float = math.inf) -> dict[str, str]:
    """The steps, tokens and latest figures in a run's metrics.jsonl, up to `step`."""
    facts, figures, tokens = {}, {}, 0
    with contextlib.suppress(OSError), metrics.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill can leave half a line
                record = json.loads(line)
                if record["step"] > step:
                    break
                tokens += record.get("tokens", 0)
                facts = {"Steps": f"{record['step']:,}", "Tokens": f"{tokens:,}"}
                label = f" of {_public(record['label'])}" if "label" in record else ""
                for key in (key for key in record if key == "loss" or key.startswith("eval_")):
                    value = math.nan if record[key] is None else record[key]
                    figures[f"`{key}`{label}"] = f"{value:.4f}, at step {record['step']:,}"
    return facts | figures


def model_card(folder: Path, config: Block, run: Mapping[str, Any], facts: Mapping[str, str]) -> bytes:
    """For the export in `folder`. `config` is transformers', `run` is the run's, and `facts` are listed."""
    safe = without_secrets(run)
    settings = {key: _public(safe[key]) for key in _SETTINGS if safe.get(key) is not None}
    loader, is_adapter = settings.get("train_loader", {}), (folder / ADAPTER_CONFIG).is_file()
    metadata: Block = {"library_name": "peft" if is_adapter else "transformers"}
    base = "none, trained from scratch"
    if run.get("load_path"):
        base = "a checkpoint of an earlier run"
    elif ModelSection(run["model"]).options.loads_weights:
        base = settings["model"]["pretrained_model_name_or_path"]
        if "/" in base:
            metadata["base_model"] = base
    sources = [value for key, value in walk(loader) if isinstance(value, str) and _SOURCE_KEYS & set(key)]
    objective = _OBJECTIVES.get(loader.get("name"), loader.get("name"))
    facts = {"Base model": base, "Data": ", ".join(dict.fromkeys(sources)), "Objective": objective, **facts}

    kind = "Seq2SeqLM" if config.get("is_encoder_decoder") else "CausalLM"
    trust = ", trust_remote_code=True" if "auto_map" in config else ""
    auto = f"transformers.AutoModelFor{kind}"
    load = f"model = {auto}.from_pretrained(name{trust})"
    if (folder / "base").is_dir():
        # Without `adapter_kwargs`, transformers would follow the adapter to where the base was written.
        load = 'inner = {"subfolder": "base"}\n'
        load += f"base = {auto}.from_pretrained(name, adapter_kwargs=inner, **inner{trust})\n"
        load += "model = peft.PeftModel.from_pretrained(base, name)"
    elif is_adapter:
        load = f"model = peft.AutoPeftModelFor{kind}.from_pretrained(name{trust})"
    return _TEMPLATE.format(
        metadata=yaml.safe_dump(metadata),
        title=_public(safe.get("run_name") or "A model"),
        facts="\n".join(f"- {name}: {text}" for name, text in facts.items() if text),
        libraries="peft, transformers" if is_adapter else "transformers",
        load=load,
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
    ).encode()


def _public(value: Any, key: object = None) -> Any:
    """With only the last part of each path or URL. A name on the hub stays whole."""
    if isinstance(value, dict):
        return {_public(name): _public(child, name) for name, child in value.items()}
    if isinstance(value, list):
        return [_public(child, key) for child in value]
    if not isinstance(value, str) or "/" not in value:
        return value
    is_hub_name = key in _HUB_KEYS and re.fullmatch(r"\w[\w.-]*/[\w.-]+", value)
    return value if is_hub_name and not os.path.exists(value) else PurePath(value).name
