"""A run's loggers, callbacks, algorithms and profiler."""

from collections.abc import Sequence

import torch
from composer import Logger, State
from composer.callbacks import EarlyStopper, Generate, ThresholdStopper
from composer.core import Algorithm, Callback
from composer.loggers import LoggerDestination
from composer.profiler import JSONTraceHandler, Profiler, cyclic_schedule

from foundry_ext import foundry
from foundry_ext.config import RunConfig, without_secrets
from foundry_ext.config.keys import Block
from foundry_ext.config.placement import Placement
from foundry_ext.config.sections import plain_copy
from foundry_ext.errors import ConfigError
from foundry_ext.models.description import describe
from foundry_ext.training import registry
from foundry_ext.training.direction import lower_is_better


def logged_config(config: RunConfig, placement: Placement, parameters: int) -> Block:
    """The run's settings as Foundry shows them to loggers and callbacks."""
    logged: Block = without_secrets(config) | {
        "n_gpus": placement.layout.devices,
        "n_params": parameters,
        "precision": placement.precision,
        "device_train_batch_size": placement.batch_size,
        "device_train_microbatch_size": placement.microbatch_size,
        "device_train_grad_accum": placement.microbatches,
        "device_eval_batch_size": placement.eval_batch_size,
    }
    if config.metadata and config.flatten_metadata:
        metadata = logged.pop("metadata")
        clashes = sorted(logged.keys() & metadata.keys())
        if clashes:
            raise ConfigError(
                f"metadata.{clashes[0]} has the name of a setting. Rename it, or set flatten_metadata: false."
            )
        logged |= metadata
    return logged


def build_all(kind: str, section: Block | None) -> list[Algorithm | LoggerDestination]:
    return [_build(kind, name, settings, {}) for name, settings in _entries(section)]


def build_callbacks(
    config: RunConfig, logged: Block, device_type: str
) -> tuple[list[Callback], list[Callback]]:
    """The ordinary callbacks, and those that export the model, which have to run after a save."""
    callbacks = []
    for name, settings in _entries(config.callbacks):
        if name == "speed_monitor" and device_type != "cuda":
            # Left unset, it starts the XLA runtime to look for a Trainium chip, even in a CPU run.
            settings.setdefault("gpu_flops_available", 0)
        if name == "hf_checkpointer":
            from foundry_ext.foundry.hf_checkpointer import HFCheckpointer

            callbacks.append(HFCheckpointer(**settings))
        elif name == "generate_callback":
            callbacks.append(GenerateWithAnyModel(**settings))
        else:
            callbacks.append(_build("callback", name, settings, logged))
        # Without `comp`, Composer's stoppers would want a cross-entropy to rise.
        added = callbacks[-1]
        if isinstance(added, EarlyStopper | ThresholdStopper) and settings.get("comp") is None:
            added.comp_func = torch.less if lower_is_better(added.monitor) else added.comp_func
    exporters = hf_checkpointers(callbacks)
    if config.only_hf_checkpoint and len(exporters) != 1:
        raise ConfigError("only_hf_checkpoint needs the hf_checkpointer callback. Add it under callbacks.")
    return [callback for callback in callbacks if callback not in exporters], exporters


def hf_checkpointers(callbacks: Sequence[Callback]) -> list[Callback]:
    return [each for each in callbacks if foundry.is_instance(each, "HuggingFaceCheckpointer")]


def _build(kind: str, name: str, settings: Block, logged: Block) -> Callback | Algorithm | LoggerDestination:
    constructor = registry.find_without_foundry(kind, name)
    if constructor:
        return constructor(**settings)
    from foundry_ext.foundry.registry import build

    return build(kind, name, settings, logged)


def build_profiler(section: Block | None) -> Profiler | None:
    if not section:
        return None
    settings = plain_copy(section)
    if "schedule" not in settings:
        raise ConfigError(
            "profiler needs a schedule, such as {skip_first: 1, wait: 0, warmup: 1, active: 4}."
        )
    schedule, trace = settings.pop("schedule"), settings.pop("json_trace_handler", None)
    try:
        handlers = [JSONTraceHandler(**trace)] if trace else []
        return Profiler(**settings, trace_handlers=handlers, schedule=cyclic_schedule(**schedule))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"profiler: {error}") from None


def _entries(section: Block | None) -> list[tuple[str, Block]]:
    return [(name, plain_copy(settings) or {}) for name, settings in (section or {}).items()]


class GenerateWithAnyModel(Generate):
    """Composer cuts the prompt's length off every output, but only a decoder-only model repeats it."""

    def generate(self, state: State, logger: Logger) -> None:
        model = state.model
        if not describe(model).is_encoder_decoder:
            super().generate(state, logger)
            return
        generate = model.generate

        def after_the_prompt(input_ids: torch.Tensor, **settings: object) -> torch.Tensor:
            made = generate(input_ids, **settings)[:, 1:]  # without the decoder's start token
            prompts = input_ids.repeat_interleave(len(made) // len(input_ids), dim=0)
            return torch.cat([prompts.to(made.device), made], dim=1)

        model.generate = after_the_prompt
        try:
            super().generate(state, logger)
        finally:
            model.generate = generate
