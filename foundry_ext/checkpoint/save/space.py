"""What a run will write to its disks, beside their free space. `check` and `train` both ask."""

import math
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from composer.core import State
from composer.utils import dist

from foundry_ext import quantities
from foundry_ext.checkpoint import live_run
from foundry_ext.checkpoint.storage.catalog import save_location
from foundry_ext.checkpoint.storage.stores import is_remote
from foundry_ext.config import RunConfig
from foundry_ext.config.values import split_time
from foundry_ext.errors import CheckpointError
from foundry_ext.optim.base import state_bytes
from foundry_ext.parallel.ranks import Ranks

_KEPT_FOR_ROLLBACK = 2


@dataclass(frozen=True)
class Sizes:
    """In bytes, over all ranks."""

    weights: int
    trained: int
    optimizer: int
    has_adapter: bool

    def checkpoint(self, config: RunConfig) -> int:
        weights = self.trained if self.has_adapter and saves_adapter_only(config) else self.weights
        return weights + (0 if config.save_weights_only else self.optimizer)

    @property
    def export(self) -> int:
        return self.trained if self.has_adapter else self.weights


@dataclass(frozen=True)
class DiskUse:
    folder: Path
    free: int
    checkpoints: int  # how many more than now are there at the fullest
    each: int
    export: int

    @property
    def needed(self) -> int:
        return self.checkpoints * self.each + self.export

    def __str__(self) -> str:
        parts = [f"{self.checkpoints} × {quantities.memory(self.each)} of checkpoints"] * bool(
            self.checkpoints
        )
        parts += [f"{quantities.memory(self.export)} for hf/"] * bool(self.export)
        return (
            f"{' and '.join(parts) or 'nothing'}, where {self.folder} has {quantities.memory(self.free)} free"
        )


def saves_adapter_only(config: RunConfig) -> bool:
    """Weights from load_path exist nowhere else that a resumed run would look."""
    return bool(config.model.options.should_save_peft_only and not config.load_path)


def steps_in(
    config: RunConfig, time: int | str, tokens_per_step: float, steps_per_epoch: int | None
) -> float | None:
    """None where that depends on the clock, or on data of unknown size."""
    amount, unit = split_time(time)
    if unit == "dur":
        whole = steps_in(config, config.max_duration, tokens_per_step, steps_per_epoch)
        return whole and amount * whole
    per_step = {"sp": config.global_train_batch_size, "tok": tokens_per_step}
    each = {"ba": 1, "ep": steps_per_epoch, **{name: 1 / size for name, size in per_step.items()}}.get(unit)
    return amount * each if each else None


def disk_use(
    config: RunConfig, run_dir: Path, sizes: Sizes, saves: int | None, hosts: int, present: int = 0
) -> list[DiskUse]:
    """For each disk of the first host. `saves` are to come, and `present` checkpoints will be rotated."""
    keep, each = config.save_num_checkpoints_to_keep, sizes.checkpoint(config)
    location = save_location(config.save_folder, config.run_name or run_dir.name, run_dir)
    if is_remote(location):  # Each host holds its own part until that is uploaded.
        folder, count, each = run_dir, int(saves != 0), each // hosts
    else:
        folder, count = Path(location).expanduser(), (1 if saves is None else saves) * (keep != 0)
        if keep > 0:  # The oldest goes only once the next is whole.
            most = keep + 1 + _KEPT_FOR_ROLLBACK * (config.loss_spikes == "rollback")
            count = min(max(most - present, 1), most if saves is None else saves)
    saving, exporting = _existing(folder), _existing(run_dir)
    if saving.stat().st_dev == exporting.stat().st_dev:
        return [DiskUse(saving, shutil.disk_usage(saving).free, count, each, sizes.export)]
    return [
        DiskUse(saving, shutil.disk_usage(saving).free, count, each, 0),
        DiskUse(exporting, shutil.disk_usage(exporting).free, 0, each, sizes.export),
    ]


def saves_left(steps: float | None, interval: float | None, step: int = 0) -> int | None:
    if steps is None or interval is None:
        return None
    if not interval or steps <= step:
        return 0
    interval = max(interval, 1)
    return math.ceil(steps / interval) - math.floor(step / interval)


def check_space(config: RunConfig, run_dir: Path, state: State, sizes: Sizes, present: int) -> None:
    """Refuse a run whose first save would fail, and warn of one that will fill a disk later."""
    tokens = config.global_train_batch_size * config.max_seq_len
    epoch = None if state.dataloader_len is None else int(state.dataloader_len)
    whole, interval = (
        steps_in(config, time, tokens, epoch) for time in (config.max_duration, config.save_interval)
    )
    saves = (
        0
        if state.timestamp >= state.max_duration
        else saves_left(whole, interval, int(state.timestamp.batch))
    )
    hosts = max(dist.get_world_size() // dist.get_local_world_size(), 1)
    for disk in disk_use(config, run_dir, sizes, saves, hosts, present):
        if not disk.free or disk.needed <= disk.free:  # Some network file systems report no size at all.
            continue
        remedy = "Free some space, or choose another save_folder or run_dir"
        if disk.checkpoints and disk.each > disk.free:
            raise CheckpointError(f"Not even one checkpoint would fit: the run will write {disk}. {remedy}.")
        warnings.warn(
            f"The disk will fill up, and the run will then stop: it will write {disk}. {remedy}, or lower "
            "save_num_checkpoints_to_keep.",
            stacklevel=1,
        )


def live_sizes(state: State, ranks: Ranks) -> Sizes:
    """Pipeline stages hold different parameters, so they are gathered by name."""
    moments = {key: size for each in state.optimizers for key, size in state_bytes(each).items()}
    own = {
        names[0]: (_whole_bytes(tensor), tensor.requires_grad, moments.get(tensor, 0))
        for tensor, names in live_run.names_by_tensor(live_run.named_tensors(state.model)).items()
    }
    rows = {name: row for theirs in ranks.gather(own) for name, row in theirs.items()}.values()
    return Sizes(
        weights=sum(size for size, _, _ in rows),
        trained=sum(size for size, is_trained, _ in rows if is_trained),
        optimizer=sum(size for _, _, size in rows),
        has_adapter=live_run.has_adapter(state.model),
    )


def _whole_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
