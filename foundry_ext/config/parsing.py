"""From a file or a mapping to a `RunConfig`, or to one error that lists every mistake."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from foundry_ext.config import fsdp
from foundry_ext.config.checks import parse_sections
from foundry_ext.config.interpolation import resolve
from foundry_ext.config.keys import Block, put, walk
from foundry_ext.config.limits import Budget, bounded_copy
from foundry_ext.config.overrides import apply_overrides
from foundry_ext.config.problems import Origins, Problems
from foundry_ext.config.reading import read_mapping, read_text
from foundry_ext.config.schema import RunConfig
from foundry_ext.config.validation import validate
from foundry_ext.errors import ConfigError

_COMPUTED = ("n_gpus", "device_train_batch_size", "device_train_grad_accum")


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> RunConfig:
    """Read a YAML file and apply `dotted.key=value` overrides to it."""
    file = Path(os.path.expanduser(path))
    problems = Problems(Origins(file=str(file)))
    values = read_mapping(read_text(file), problems)
    apply_overrides(values, overrides, problems)
    return _parse(values, problems)


def parse_config(config: RunConfig | Mapping[str, object]) -> RunConfig:
    """Validate a mapping, which may be OmegaConf's and may hold `${...}`. The mapping is left as it is."""
    problems = Problems()
    if isinstance(config, RunConfig):
        if config.to_dict() == config._validated:
            return config
        config = config.to_dict()  # built or edited by hand, so its typed sections can't be trusted
    if not isinstance(config, Mapping):
        raise ConfigError(
            f"Expected a mapping of settings, not a {type(config).__name__}. "
            "To read a file, use foundry_ext.config.load_config."
        )
    return _parse(bounded_copy(config, Budget(problems)), problems)


def _parse(values: Block, problems: Problems) -> RunConfig:
    resolve(values, problems)
    for key, text in walk(values):
        # Any setting can be a path, those of plugins included, so `~/` is recognised by its look.
        if isinstance(text, str) and text.startswith("~") and "/" in text:
            put(values, key, os.path.expanduser(text))
    parse_sections(values, problems)

    notes = fsdp.translate(values, problems)
    computed = [name for name in _COMPUTED if values.pop(name, None) is not None]
    if computed:
        notes.append(
            f"{', '.join(computed)}: not used. As in Foundry, the run computes this from "
            "global_train_batch_size and its devices."
        )
    if isinstance(values.get("eval_loader"), list):
        values["eval_loaders"] = values.pop("eval_loader")
    if values.get("parallelism", {}) is None:
        del values["parallelism"]

    config = validate(RunConfig, values, (), problems)
    if config is not None:
        _check_checkpoints_needed(config, problems)
    problems.raise_if_any()
    assert config is not None
    config._origins, config._validated = problems.origins, config.to_dict()
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return config


def _check_checkpoints_needed(config: RunConfig, problems: Problems) -> None:
    is_local = "://" not in (config.save_folder or "")
    obstacles = {
        "save_weights_only": config.save_weights_only,
        "save_ignore_keys": config.save_ignore_keys,
        "save_num_checkpoints_to_keep: 0": config.save_num_checkpoints_to_keep == 0 and is_local,
    }
    for setting in (name for name, is_set in obstacles.items() if is_set):
        if config.loss_spikes == "rollback":
            problems.add(
                ("loss_spikes",), f"rollback needs whole checkpoints. Remove {setting}, or use skip."
            )
        if config.keep_best and setting != "save_weights_only":
            problems.add(("keep_best",), f"needs checkpoints that hold every weight. Remove {setting}.")
