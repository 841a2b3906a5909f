"""Loggers, callbacks, algorithms and the profiler, made by Foundry's builders."""

import copy
import logging
from typing import Any

from composer.core import Algorithm, Callback
from composer.loggers import LoggerDestination
from composer.profiler import JSONTraceHandler, Profiler, cyclic_schedule
from llmfoundry.utils import builders

from foundry_ext.config import RunConfig, without_secrets
from foundry_ext.errors import ConfigError
from foundry_ext.training.generate import GenerateWithAnyModel


def set_log_level(config: RunConfig) -> None:
    if config.python_log_level is not None:
        for library in ("foundry_ext", "llmfoundry", "streaming"):  # the Trainer sets Composer's
            logging.getLogger(library).setLevel(config.python_log_level.upper())


def logged_config(config: RunConfig, derived: dict[str, Any]) -> dict[str, Any]:
    """The run's settings as Foundry shows them to loggers and callbacks."""
    logged = without_secrets(config) | derived
    if config.metadata and config.flatten_metadata:
        metadata = logged.pop("metadata")
        if clashes := sorted(logged.keys() & metadata.keys()):
            raise ConfigError(
                f"metadata.{clashes[0]} has the name of a setting. Rename it, or set flatten_metadata: false."
            )
        logged |= metadata
    return logged


def build_loggers(config: RunConfig) -> list[LoggerDestination]:
    return [builders.build_logger(name, settings) for name, settings in _entries(config.loggers)]


def build_algorithms(config: RunConfig) -> list[Algorithm]:
    return [builders.build_algorithm(name, settings) for name, settings in _entries(config.algorithms)]


def build_callbacks(config: RunConfig, logged: dict[str, Any], device_type: str) -> list[Callback]:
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
            callbacks.append(builders.build_callback(name, settings, train_config=logged))
    return callbacks


def build_profiler(config: RunConfig) -> Profiler | None:
    if not config.profiler:
        return None
    settings = copy.deepcopy(config.profiler)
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


def _entries(section: dict[str, Any] | None) -> list[tuple[str, dict[str, Any]]]:
    return [(name, copy.deepcopy(settings) or {}) for name, settings in (section or {}).items()]
