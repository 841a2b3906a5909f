"""`check`'s lines about checkpoints: the work that a kill can cost, and the disk that the run will fill."""

import math

from foundry_ext import quantities
from foundry_ext.checkpoint.save.space import Sizes, disk_use, saves_left, steps_in
from foundry_ext.checkpoint.storage.stores import is_remote
from foundry_ext.commands.check.plan import Plan
from foundry_ext.config.values import split_time
from foundry_ext.training.run_folder import run_dir_of


def saving_rows(plan: Plan, step_seconds: float) -> dict[str, str]:
    config, parts = plan.config, (plan.model.footprint.blocks, plan.model.footprint.rest)
    tokens = config.global_train_batch_size * plan.model.tokens_per_row

    def steps(time: int | str) -> float | None:
        amount, unit = split_time(time)
        return amount / step_seconds if unit == "sec" else steps_in(config, time, tokens, None)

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
    sizes = Sizes(
        weights=sum(part.weights for part in parts),
        trained=sum(part.gradients for part in parts),
        optimizer=sum(part.optimizer for part in parts),
        has_adapter=options.peft_config is not None or bool(options.pretrained_lora_id_or_path),
    )
    hosts = 1 if plan.hardware.device_type == "cpu" else plan.hardware.hosts(plan.settings.layout.devices)
    saves = saves_left(whole, interval)
    disks = disk_use(config, run_dir_of(config), sizes, saves, hosts)
    lines = [f"{disk}{': NOT ENOUGH' if disk.needed > disk.free else ''}" for disk in disks]
    if saves is None and config.save_num_checkpoints_to_keep < 0 and not is_remote(config.save_folder or ""):
        lines.append("and one more checkpoint at each save, since all are kept")
    return {"A kill costs": cost, "Disk": "\n".join(lines)}
