"""Let a run that began under release 0.1.0 go on in its folder, with its model, batches and sentinels."""

import warnings

from torch import nn

from foundry_ext.checkpoint.load.legacy import holds_legacy_run
from foundry_ext.checkpoint.manager import Checkpoints
from foundry_ext.checkpoint.storage.catalog import save_location
from foundry_ext.config import RunConfig
from foundry_ext.config.problems import Origins, Problems
from foundry_ext.config.reading import read_value
from foundry_ext.data.batches import is_legacy
from foundry_ext.models.sentinels import LEGACY_SENTINELS
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.training.planner.model_summary import weightless_model
from foundry_ext.training.resolve import ResolvedRun
from foundry_ext.training.run_folder import run_dir_of, with_run_name


def with_stored_names(config: RunConfig) -> RunConfig:
    """0.1.0 took `run_name=1.10` for the number 1.1. The same command continues a run that it stored so."""
    renamed: dict[str, str] = {}
    for key in ("run_name", "run_dir", "save_folder"):
        typed = config.origins.numerals.get((key,))
        if typed and typed == getattr(config, key):
            name = str(read_value(typed, Problems(Origins())))
            renamed |= {key: name} if name != typed else {}
    if not renamed:
        return config
    stored = with_run_name(config.model_copy(update=renamed))
    location = save_location(stored.save_folder, stored.run_name or "", run_dir_of(stored))
    if not Ranks().on_first(lambda: holds_legacy_run(location, stored.run_name)):
        return config
    key = next(iter(renamed))
    warnings.warn(
        f"foundry_ext 0.1.0 read {key}: {getattr(config, key)} as {renamed[key]}, so this goes on with the "
        "run that it stored under that name. For a new run, put the name in quotes.",
        stacklevel=1,
    )
    return stored


def keep_as_begun(run: ResolvedRun, checkpoints: Checkpoints) -> None:
    """Call it before the model and the loaders are built."""
    run.has_legacy_data = is_legacy(checkpoints.data_fingerprint)
    if checkpoints.has_legacy_sentinels:
        run.tokenizer.init_kwargs[LEGACY_SENTINELS] = True
    run.legacy_config = checkpoints.legacy_config(lambda: _weightless(run))


def _weightless(run: ResolvedRun) -> nn.Module | None:
    cls = run.spec.cls
    if not (issubclass(cls, HuggingFaceModelWithZLoss) or hasattr(cls, "weightless")):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return weightless_model(run, run.tokenizer)
    except Exception:  # A plugin's model may need values. A changed config is then refused, by name.
        return None
