"""`check`'s lines about checkpoints: the work that a kill can cost, and the room on the disk."""

import math
import shutil

from foundry_ext import quantities
from foundry_ext.checkpoint.save.snapshot import saves_adapter_only
from foundry_ext.checkpoint.save.space import disk_share
from foundry_ext.commands.check.plan import Plan
from foundry_ext.config.values import split_time
from foundry_ext.storage import is_remote
from foundry_ext.training.run_folder import run_dir_of


def saving_rows(plan: Plan, step_seconds: float) -> dict[str, str]:
    config, parts = plan.config, (plan.model.footprint.blocks, plan.model.footprint.rest)
    tokens = config.global_train_batch_size * plan.model.tokens_per_row

    per_step = {"ba": 1, "sp": config.global_train_batch_size, "tok": tokens, "sec": step_seconds}

    def steps(time: int | str) -> float | None:
        """None where that depends on the data."""
        amount, unit = split_time(time)
        if unit == "dur":
            whole = steps(config.max_duration)
            return whole and amount * whole
        return amount / per_step[unit] if unit in per_step else None

    whole, interval = steps(config.max_duration), steps(config.save_interval)
    keeps_none = config.save_num_checkpoints_to_keep == 0 and not is_remote(config.save_folder or "")
    if interval == 0 or keeps_none:
        cost = "the whole run, which has no regular saves"
    elif interval is None:
        cost = f"up to one save_interval ({config.save_interval}), whose length depends on the data"
    else:
        lost = math.ceil(min(interval, whole or math.inf))
        cost = f"up to {lost:,} steps, {quantities.duration(lost * step_seconds)}"

    options = config.model.options
    has_adapter = options.peft_config is not None or bool(options.pretrained_lora_id_or_path)
    adapter_only = has_adapter and saves_adapter_only(config)
    size = sum(part.gradients if adapter_only else part.weights for part in parts)
    if not config.save_weights_only:
        size += sum(part.optimizer for part in parts)
    hosts = 1 if plan.hardware.device_type == "cpu" else plan.hardware.hosts(plan.settings.layout.devices)
    folder, size = disk_share(config, run_dir_of(config), size, hosts)
    free = shutil.disk_usage(folder).free
    disk = f"{quantities.memory(size)} a checkpoint; {folder} has room for {int(free // size):,}"
    # The oldest checkpoint goes only once the next is whole.
    needed = 1 if is_remote(config.save_folder or "") else max(config.save_num_checkpoints_to_keep, 0) + 1
    if free < needed * size and not keeps_none:
        disk += ": NOT ENOUGH"
    return {"A kill costs": cost, "Disk": disk}
