"""Load a run's own checkpoint or its `load_path` into the Trainer, at the start or to roll back."""

import json
import logging

from composer import Trainer
from composer.core import State
from transformers import PreTrainedModel

from foundry_ext.checkpoint import live_run
from foundry_ext.checkpoint.checkpointer import Checkpointer
from foundry_ext.checkpoint.fingerprints import (
    changed_weights,
    data_fingerprint,
    has_data_fingerprint,
    weight_fingerprints,
)
from foundry_ext.checkpoint.load import migrations
from foundry_ext.checkpoint.load.changes import model_changes, tokenizer_changes
from foundry_ext.checkpoint.load.restore import Unrestorable, first_few, forget_progress, restore
from foundry_ext.checkpoint.load.start import Start, refusal
from foundry_ext.checkpoint.save.space import check_space
from foundry_ext.checkpoint.storage.catalog import first_whole, lineage
from foundry_ext.data.batches import SeekableLoader
from foundry_ext.errors import CheckpointError
from foundry_ext.parallel.ranks import Ranks

log = logging.getLogger(__name__)


def resume(trainer: Trainer, checkpointer: Checkpointer) -> None:
    """Load `checkpointer.start`, if that is a checkpoint, and get ready to save. Every rank calls this."""
    start, state, ranks = checkpointer.start, trainer.state, checkpointer.ranks
    if start.saved is not None:
        _load(trainer, checkpointer)
    if not checkpointer.folder.accepts_saves:
        return
    fingerprint = ranks.on_first(lambda: data_fingerprint(live_run.train_loader(state)))
    checkpointer.snapshots.prepare(state, fingerprint)
    if state.timestamp < state.max_duration:
        check_space(checkpointer.config, checkpointer.run_dir, state, ranks)
    if start.has_moved:  # Once config.yaml names the new save folder, nothing leads to the old one.
        checkpointer.save_now(state)


def roll_back(trainer: Trainer, checkpointer: Checkpointer, first: int, last: int) -> int:
    """Load the last checkpoint before step `first`, or else the earliest before `last`. Returns its step."""
    checkpointer.saver.wait()
    config, folder, ranks = checkpointer.config, checkpointer.folder, checkpointer.ranks
    own = lineage(ranks.on_first(folder.catalog).checkpoints(folder.store), checkpointer.start.run_id)
    candidates = [entry for entry in own if entry.manifest.step < first]
    candidates += [entry for entry in reversed(own) if first <= entry.manifest.step < last]
    if (entry := first_whole(candidates, [], ranks)) is None:
        raise CheckpointError(f"{folder.store.uri()} has no checkpoint to roll back to from step {last}.")
    start = Start(entry.manifest.run_id, entry.manifest.sequence, continues=True)
    start.open(entry, False, ranks)
    forget_progress(trainer.state)
    restore(start, trainer, config, ranks, checkpointer.runtime.shard_optimizer_state)
    checkpointer.remove_downloads()
    checkpointer.restart_schedule()
    return entry.manifest.step


def _load(trainer: Trainer, checkpointer: Checkpointer) -> None:
    start, config, ranks = checkpointer.start, checkpointer.config, checkpointer.ranks
    assert start.saved is not None
    uri, model = start.saved.uri, live_run.base_model(trainer.state.model)
    if not start.config and isinstance(model, PreTrainedModel):  # Composer's format doesn't name its model.
        migrations.migrate_weights(start.saved, model.config.to_dict())
    if start.continues and (changes := _changed_inputs(start, trainer.state, ranks)):
        raise refusal(config, checkpointer.run_dir, uri, start.step, changes)
    try:
        restore(start, trainer, config, ranks, checkpointer.runtime.shard_optimizer_state)
    except Unrestorable as fault:
        if not start.continues:
            raise
        raise refusal(config, checkpointer.run_dir, uri, start.step, [fault.reason], fault.globs) from None
    if isinstance(loader := live_run.train_loader(trainer.state), SeekableLoader):
        rows_done = int(trainer.state.timestamp.sample)
        loader.schedule.resume(rows_done, start.saved.state.get("phase_starts"), start.config)
    start.saved = None  # frees its tensors
    checkpointer.remove_downloads()
    log.info("Loaded %s from %s", "the weights" if start.step is None else f"step {start.step}", uri)
    if start.continues and not start.has_moved:
        checkpointer.mark_saved(trainer.state)
        checkpointer.saver.last_uri = uri


def _changed_inputs(start: Start, state: State, ranks: Ranks) -> list[str]:
    """The config may be the same while the files that it names are not, or are now read differently."""
    saved, loader = start.saved, live_run.train_loader(state)
    assert saved is not None
    fingerprint = saved.state.get("data_fingerprint")

    def compare_files() -> list[str]:
        live = live_run.model_assets(state.model)
        # Where the tokens themselves are compared, a chat template matters only through them.
        with_template = fingerprint is None or live_run.is_streaming(loader)
        changes = model_changes(start.assets, live) + tokenizer_changes(start.assets, live, with_template)
        if not changes and fingerprint is not None and not has_data_fingerprint(loader, fingerprint):
            changes.append(start.data_moved or "the data in train_loader.dataset has changed")
        model_type = json.loads(live.get(live_run.CONFIG, "{}")).get("model_type")
        return changes + migrations.corrections(saved, start.config, model_type, loader)

    changes = ranks.on_first(compare_files)
    if base := saved.state.get("base_weights"):
        tensors = {name: each for name, each in live_run.named_tensors(state.model).items() if name in base}
        if names := changed_weights(base, weight_fingerprints(tensors, ranks)):
            changes.append(f"the base model's weights have changed ({first_few(names)})")
    return changes
