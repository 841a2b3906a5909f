"""What `check` prints about a plan: a text under each heading."""

import shutil
import textwrap
import timeit
from dataclasses import asdict

import torch

from foundry_ext import quantities
from foundry_ext.checkpoint.save.snapshot import saves_adapter_only
from foundry_ext.checkpoint.save.space import disk_share
from foundry_ext.commands.check.plan import Plan
from foundry_ext.commands.check.preview import decoded_example, stream_lines
from foundry_ext.config.environment import check_data_paths
from foundry_ext.config.hardware import DEVICE_TYPES
from foundry_ext.config.problems import Problems
from foundry_ext.config.values import split_time
from foundry_ext.errors import ConfigError
from foundry_ext.ops.cpu import tuned_cpu
from foundry_ext.storage import is_remote
from foundry_ext.training.run_folder import run_dir_of

_EXAMPLE_CHARACTERS = 300


def plan_rows(plan: Plan) -> dict[str, str]:
    return _work(plan) | _memory(plan) | _time(plan) | _example(plan)


def _work(plan: Plan) -> dict[str, str]:
    config, model, run = plan.config, plan.model, plan.placement
    rows = config.global_train_batch_size
    tokens, flops = rows * model.tokens_per_row, rows * model.flops_per_row
    targets = f" → {model.target_len}" if model.is_encoder_decoder else ""
    texts = {
        "Model": model.name,
        "Parameters": f"{model.parameters:,}",
        "Attention": model.attention,
        "Batch": f"{rows} rows of {model.input_len}{targets} tokens",
        "Tokens": f"{tokens:,} a step",
        "FLOPs": f"{flops:.3g} a step",
        "Hardware": f"{run.layout.devices} × {plan.hardware.label}, {run.precision}",
        "Layout": f"{run.layout}; {run.microbatches} × {run.microbatch_size} rows on each device",
    }
    if model.trained_parameters < model.parameters:
        texts["Parameters"] += f", {model.trained_parameters:,} trained"
    if plan.steps:
        texts["Tokens"] += f"; {quantities.count(tokens * plan.steps)} in {plan.steps:,} steps"
        texts["FLOPs"] += f"; {flops * plan.steps:.3g} in all"
    else:
        amount, unit = split_time(config.max_duration)
        texts["Tokens"] += f", for {amount:g} × the data" if unit == "ep" else f", for {config.max_duration}"
    if config.recompute_every > 1:
        texts["Layout"] += f", recomputing one block in {config.recompute_every}"
    elif config.activation_checkpointing:
        texts["Layout"] += (
            ", recomputing every block" if config.recompute_every else ", recomputing selectively"
        )
    return texts


def _memory(plan: Plan) -> dict[str, str]:
    parts = plan.memory
    lines = [f"{quantities.memory(sum(parts.values()))} of {quantities.memory(plan.capacity)} on each device"]
    lines += [f"{quantities.memory(size):>11}  {name}" for name, size in parts.items()]
    return {"Memory": "\n".join(lines), "Fits": "yes" if plan.fits else f"no. {_suggestion(plan)}"}


def _suggestion(plan: Plan) -> str:
    other = next((each for each in plan.alternatives() if each.fits), None)
    if other is None and plan.hardware.device_type == "cpu":
        return "No layout fits this machine. To plan for another, give --hardware and --devices."
    if other is None:
        return "No layout fits. Lower max_seq_len, or raise global_train_batch_size to use more devices."
    written, layout = plan.config.parallelism.model_dump(), other.placement.layout
    words = [f"--devices {layout.devices}"]
    for axis, size in asdict(layout).items():
        if written[axis] != size and (axis, written[axis]) != ("shard", -1):
            words.append(f"parallelism.{axis}={size}")
    if not written["reshard_after_forward"]:
        words.append("parallelism.reshard_after_forward=true")
    if other.config.recompute_every != plan.config.recompute_every:
        words.append("activation_checkpointing=true")
    words.append(f"device_train_microbatch_size={other.placement.microbatch_size}")
    return f"This does, at {quantities.memory(sum(other.memory.values()))}:\n{' '.join(words)}"


def _time(plan: Plan) -> dict[str, str]:
    hardware, run = plan.hardware, plan.placement
    if hardware.device_type == "cpu":
        matrix = torch.ones(1024, 1024)
        with tuned_cpu():
            fastest = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8))
        peak, kind = 2 * 1024**3 / fastest, "measured"
    else:
        one = hardware.peak_flops(run.precision) or hardware.half_precision_flops
        peak, kind = one * run.layout.devices, "peak"
    share = DEVICE_TYPES[hardware.device_type].utilisation
    seconds = plan.config.global_train_batch_size * plan.model.flops_per_row / (peak * share)
    total = f"{quantities.duration(seconds * plan.steps)}: " if plan.steps else ""
    return {
        "Time": f"{total}{seconds:.3g} s a step, at {share:.0%} of the {kind} {quantities.flop_rate(peak)}",
        **_saving(plan, seconds),
    }


def _saving(plan: Plan, step_seconds: float) -> dict[str, str]:
    config, parts = plan.config, (plan.model.footprint.blocks, plan.model.footprint.rest)
    interval = plan.steps_in(config.save_interval, step_seconds)
    keeps_none = config.save_num_checkpoints_to_keep == 0 and not is_remote(config.save_folder or "")
    if interval == 0 or keeps_none:
        cost = "the whole run, which has no regular saves"
    elif interval is None:
        cost = f"up to one save_interval ({config.save_interval}), whose length depends on the data"
    else:
        lost = min(interval, plan.steps_in(config.max_duration, step_seconds) or interval)
        cost = f"up to {lost:,} steps, {quantities.duration(lost * step_seconds)}"

    options = config.model.options
    has_adapter = options.peft_config is not None or bool(options.pretrained_lora_id_or_path)
    adapter_only = has_adapter and saves_adapter_only(config)
    size = sum(part.gradients if adapter_only else part.weights for part in parts)
    if not config.save_weights_only:
        size += sum(part.optimizer for part in parts)
    hosts = 1 if plan.hardware.device_type == "cpu" else plan.hardware.hosts(plan.placement.layout.devices)
    folder, size = disk_share(config, run_dir_of(config), int(size), hosts)
    free = shutil.disk_usage(folder).free
    disk = f"{quantities.memory(size)} a checkpoint; {folder} has room for {int(free // size):,}"
    # The oldest checkpoint goes only once the next is whole.
    needed = 1 if is_remote(config.save_folder or "") else max(config.save_num_checkpoints_to_keep, 0) + 1
    if free < needed * size and not keeps_none:
        disk += ": NOT ENOUGH"
    return {"A kill costs": cost, "Disk": disk}


def _example(plan: Plan) -> dict[str, str]:
    config, model = plan.config, plan.model
    if model.tokenizer is None:
        return {"Example": "none, without the tokenizer"}
    try:
        problems = Problems(config.origins)
        check_data_paths(config, problems)
        problems.raise_if_any()
    except ConfigError as error:
        return {"Example": f"none: the run will need its data. {error}"}
    example = decoded_example(
        config.train_loader,
        model.tokenizer,
        is_encoder_decoder=model.is_encoder_decoder,
        max_seq_len=config.max_seq_len,
    )
    if example is None:
        return {"Example": "none: the data isn't on this machine, or is read by one of Foundry's loaders"}
    streams = "\n".join(stream_lines(config, model.tokenizer, model.is_encoder_decoder))
    rows = {"Data": streams} if streams else {}
    for part, text in example.items():
        rows[f"Example {part}"] = textwrap.fill(
            textwrap.shorten(text, _EXAMPLE_CHARACTERS, placeholder=" ..."), 90
        )
    return rows
