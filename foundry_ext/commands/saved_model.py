"""Open a run, a checkpoint, a Hugging Face folder or a hub name, for `eval` and `generate`."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import cast

import torch
from composer.models import HuggingFaceModel
from composer.utils import reproducibility
from transformers.utils import cached_file

from foundry_ext.checkpoint import live_run
from foundry_ext.checkpoint.live_run import ADAPTER_CONFIG, CONFIG
from foundry_ext.checkpoint.load.migrations import migrated_assets, open_checkpoint
from foundry_ext.checkpoint.load.reader import read_box
from foundry_ext.checkpoint.storage.catalog import Checkpoint, last_config, locate
from foundry_ext.checkpoint.storage.manifest import ASSETS, DamagedCheckpoint
from foundry_ext.config import parse_config
from foundry_ext.config.datasets import PYTHON_DOCS
from foundry_ext.config.keys import Block
from foundry_ext.config.model import ModelOptions
from foundry_ext.errors import CheckpointError, ConfigError, nearest_hint
from foundry_ext.models import hub
from foundry_ext.models.own_modules import OWN_SETTINGS
from foundry_ext.models.weights import weightless
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.start import find_devices
from foundry_ext.storage import is_remote
from foundry_ext.training.resolve import ResolvedRun, resolve_run
from foundry_ext.training.specs import spec_for_model_type, train_specs

log = logging.getLogger(__name__)

_TOKENIZER_CONFIG = "tokenizer_config.json"
# A config must have these, and nothing here reads them.
_UNUSED = {
    "train_loader": {"name": "text", "dataset": {"path": PYTHON_DOCS}},
    "optimizer": {"name": "decoupled_adamw"},
    "scheduler": {"name": "inv_sqrt"},
    "max_seq_len": 512,
    "max_duration": "1ba",
    "global_train_batch_size": 1,
}


@dataclass
class SavedModel:
    """A model that has been found, and not yet built. `name` is for showing to the user."""

    name: str
    sections: Block  # the parts of a config that build it and its tokenizer
    trained_with: Block = field(default_factory=dict)  # its run's config, if that is known
    checkpoint: Checkpoint | None = None
    adds_adapter: bool = False  # whether it is an adapter without its base model's weights
    locate_again: Callable[[Ranks], object] | None = None  # finds `checkpoint` on all ranks together

    def resolve(self, device: str, precision: str | None, *, to_generate: bool) -> ResolvedRun:
        """`to_generate` rules XLA out, since it would compile a program for every token."""
        if to_generate and device == "auto":
            device = "gpu" if torch.cuda.is_available() else "cpu"
        settings = {"device": device, "precision": precision}
        config = parse_config(_UNUSED | self.sections | settings)
        return resolve_run(config, find_devices, to_train=True)

    def build(self, run: ResolvedRun) -> HuggingFaceModel:
        """The wrapper in evaluation mode. Its weights may be read only when it is put on a device."""
        reproducibility.seed_all(run.config.seed)
        # A plugin, or an adapter that is added to published weights, may compute from their values.
        needs_values = run.config.code_paths or self.adds_adapter
        with contextlib.nullcontext() if needs_values else weightless():
            model = cast(HuggingFaceModel, run.spec.cls.from_model_args(run.model_args(run.tokenizer)))
        if self.checkpoint:
            self._load_weights(model, self._agreed(self.checkpoint))
        return model.eval()

    def _agreed(self, found: Checkpoint) -> Checkpoint:
        """Each rank looked before they could talk, and a live run may have saved in between."""
        ranks = Ranks()
        if self.locate_again is None or len(set(ranks.gather(found.manifest.sequence))) == 1:
            return found
        found = cast(Checkpoint, self.locate_again(ranks))
        self.name = f"{found.uri} (step {found.manifest.step})"
        return found

    @torch.no_grad()
    def _load_weights(self, model: HuggingFaceModel, checkpoint: Checkpoint) -> None:
        saved = open_checkpoint(checkpoint)
        hint = " Check that the run's code_paths are as they were." if self.sections.get("code_paths") else ""
        stored = saved.state.get("model", {})
        live = live_run.named_tensors(model)
        if extra := sorted(set(stored) - set(live).union(*saved.ties)):
            raise CheckpointError(f"{saved.uri} has {extra[0]}, which the model doesn't.{hint}")
        for tensor, names in live_run.names_by_tensor(live).items():
            name = live_run.find_name(names, saved.ties, stored)
            if name is None:
                if not tensor.requires_grad and (self.adds_adapter or names[0].startswith(live_run.ADDED)):
                    continue
                raise CheckpointError(
                    f"{saved.uri} lacks {names[0]}, which save_ignore_keys may have left out. "
                    "Name the run's hf/ folder instead."
                )
            if stored[name].shape != tensor.shape:
                shapes = f"{list(stored[name].shape)} there and {list(tensor.shape)} here"
                raise CheckpointError(f"{saved.uri}: {name} is {shapes}.{hint}")
            if isinstance(model, HuggingFaceModelWithZLoss) and isinstance(tensor, torch.nn.Parameter):
                model.weights.add({tensor: partial(read_box, stored[name])})
            else:
                tensor.copy_(read_box(stored[name]))


@contextlib.contextmanager
def open_model(name: str, trust_remote_code: bool) -> Iterator[SavedModel]:
    """Downloads, and the checkpoint's config and tokenizer files, last until the context is left."""
    with tempfile.TemporaryDirectory(prefix="foundry-ext-") as scratch:
        try:
            yield _find(os.path.expanduser(name), Path(scratch), trust_remote_code)
        except ConfigError as error:
            if "trust_remote_code: true" not in str(error):
                raise
            raise ConfigError(
                f"'{name}' runs code of its own. If you trust it, add --trust_remote_code."
            ) from None


def _find(name: str, scratch: Path, trust: bool) -> SavedModel:
    if is_remote(name):
        return _from_checkpoint(name, scratch, trust)
    path = Path(name)
    if not path.exists():
        if _is_on_hub(name):
            return _from_transformers(name, trust)
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        raise ConfigError(
            f"'{name}' is not a run, a checkpoint or a model's folder (looked from {os.getcwd()}), and the "
            "model hub doesn't have it or can't be reached. For a private model, set HF_TOKEN."
            + nearest_hint(path.name, siblings)
        )
    if (path / CONFIG).is_file() or (path / ADAPTER_CONFIG).is_file():
        model = _from_transformers(name, trust)
        if path.resolve().name == "hf":
            model.trained_with = last_config(path.resolve().parent)
        return model

    try:
        model = _from_checkpoint(name, scratch, trust)
        config = last_config(path)
        if config.get("save_folder") and model.trained_with.get("run_name") != config.get("run_name"):
            raise CheckpointError(
                f"The newest checkpoint, {model.name}, is another run's. Name one of {name}'s."
            )
        return model
    except CheckpointError as error:
        if isinstance(error, DamagedCheckpoint) or not (path / "hf").is_dir():
            raise
    return _find(str(path / "hf"), scratch, trust)


def _fetch(name: str, file: str) -> str | None:
    return cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def _is_on_hub(name: str) -> bool:
    try:
        return bool(_fetch(name, CONFIG) or _fetch(name, ADAPTER_CONFIG))
    except (OSError, ValueError) as error:
        return "gated" in str(error)  # opening it then gives the remedy


def _from_transformers(name: str, trust: bool) -> SavedModel:
    model: Block = {"pretrained_model_name_or_path": name, "trust_remote_code": trust}
    tokenizer = name
    with hub.opening(name):
        adapter = None if _fetch(name, CONFIG) else _fetch(name, ADAPTER_CONFIG)
        base = adapter and json.loads(Path(adapter).read_bytes()).get("base_model_name_or_path")
    if adapter:
        if not base:
            raise ConfigError(
                f"The adapter '{name}' doesn't name its base model. Give its run or a checkpoint instead."
            )
        if Path(name, "base", CONFIG).is_file():  # The adapter names it by a path from before any move.
            base = str(Path(name, "base"))
        model.update(
            pretrained_model_name_or_path=base, pretrained_lora_id_or_path=name, allow_embedding_resizing=True
        )
        tokenizer = name if _fetch(name, _TOKENIZER_CONFIG) else base
    spec = spec_for_model_type(hub.load_config(ModelOptions.parse(model)).model_type)
    model["name"] = spec.name if spec else "hf_decoder"
    kwargs = {"trust_remote_code": True} if trust else {}
    sections = {"model": model, "tokenizer": {"name": tokenizer, "kwargs": kwargs}}
    if own := _fetch(name, OWN_SETTINGS):
        run = json.loads(Path(own).read_bytes())
        if trust and run["model"].get("name"):
            # The export stands in for the keys that built the transformers model.
            replaced = ModelOptions.model_fields.keys() - {"name", "z_loss"}
            model |= {key: value for key, value in run["model"].items() if key not in replaced}
            sections["code_paths"] = run.get("code_paths")
        else:
            log.info("%s has a subclass's modules too. To run its code, add --trust_remote_code.", name)
    return SavedModel(name, sections, adds_adapter="pretrained_lora_id_or_path" in model)


def _from_checkpoint(location: str, scratch: Path, trust: bool) -> SavedModel:
    find = partial(locate, location, scratch / "downloads", best=True)
    entry = find(Ranks(alone=True))
    if not isinstance(entry, Checkpoint):
        raise CheckpointError(
            f"{location} is not a checkpoint of foundry_ext. For a model's file, give the folder that holds "
            "it. To convert a Composer checkpoint, train with it as load_path and "
            "only_composer_checkpoint: true."
        )
    config, assets = entry.manifest.config, scratch / ASSETS
    if config.get("code_paths") and not trust:
        raise ConfigError(
            f"{entry.uri} was trained with the code in {', '.join(config['code_paths'])}. If you trust it, "
            "add --trust_remote_code; or name the run's hf/ folder."
        )
    for file, content in migrated_assets(entry).items():
        (assets / file).parent.mkdir(parents=True, exist_ok=True)
        (assets / file).write_bytes(content)

    sections: Block = {
        key: config[key] for key in ("model", "tokenizer", "seed", "code_paths") if key in config
    }
    if not config.get("code_paths"):  # a plugin gets the very settings that it had
        sections["model"] = _self_contained(config, assets, trust)
        # Foundry's tiktoken wrapper saves itself as remote code.
        if (assets / _TOKENIZER_CONFIG).is_file() and config["tokenizer"]["name"] != "tiktoken":
            sections["tokenizer"] = {"name": str(assets), "kwargs": {"trust_remote_code": trust}}
        elif not trust and (config["tokenizer"].get("kwargs") or {}).get("trust_remote_code"):
            raise ConfigError("Its tokenizer has trust_remote_code: true.")
    return SavedModel(
        f"{entry.uri} (step {entry.manifest.step})", sections, config, entry, _lacks_base(config), find
    )


def _self_contained(config: Block, assets: Path, trust: bool) -> Block:
    """The run's `model` section, changed to need nothing but the checkpoint where that has all weights."""
    model = {key: value for key, value in config["model"].items() if key != "init_device"}
    for key in ("trust_remote_code", "load_trust_pickle"):  # A checkpoint can't vouch for itself.
        if model.get(key):
            model[key] = trust
    is_ours = model["name"] in (*train_specs(), "ext_hf_t5", "hf_causal_lm")
    if not is_ours or _lacks_base(config):
        return model
    if model.get("pretrained_model_name_or_path") or model.get("adapt_from"):
        model = {
            key: model[key] for key in model if key not in ("config_overrides", "revision", "adapt_from")
        }
        model.update(pretrained_model_name_or_path=str(assets), pretrained=False)
    if (assets / ADAPTER_CONFIG).is_file():
        model.pop("pretrained_lora_id_or_path", None)
        fresh = {"init_lora_weights": True, "inference_mode": False, "base_model_name_or_path": None}
        model["peft_config"] = json.loads((assets / ADAPTER_CONFIG).read_bytes()) | fresh
    return model


def _lacks_base(config: Block) -> bool:
    model = config["model"]
    has_adapter = model.get("peft_config") is not None or model.get("pretrained_lora_id_or_path")
    return bool(has_adapter and model.get("should_save_peft_only") and not config.get("load_path"))
