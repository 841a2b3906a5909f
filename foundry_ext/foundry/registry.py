"""Look up and build the parts in Foundry's registries."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from composer.core import Callback, Evaluator
from llmfoundry import registry
from llmfoundry.utils import builders
from llmfoundry.utils.config_utils import log_dataset_uri
from torchmetrics import Metric

from foundry_ext.config import RunConfig
from foundry_ext.config.components import REGISTRIES
from foundry_ext.config.sections import plain_copy
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.foundry import shims  # noqa: F401

__all__ = ["log_dataset_uri"]


def find(kind: str, name: str) -> Callable[..., Any] | None:
    registries = (getattr(registry, each) for each in REGISTRIES[kind])
    return next((each.get(name) for each in registries if name in each), None)


def names(kind: str) -> set[str]:
    return {name for each in REGISTRIES[kind] for name in getattr(registry, each).get_all()}


def build(kind: str, name: str, settings: dict[str, Any], logged_config: Mapping[str, Any]) -> Any:
    """A callback, a logger or an algorithm."""
    if kind == "callback":
        return builders.build_callback(name, settings, train_config=logged_config)
    return getattr(builders, f"build_{kind}")(name, settings)


def build_metrics(wanted: Sequence[str]) -> list[Metric]:
    known = registry.metrics.get_all()
    for name in wanted:
        if name not in known:
            raise ConfigError(f"'{name}' is not in Foundry's metrics registry.{nearest_hint(name, known)}")
    return [builders.build_metric(name, {}) for name in wanted]


def build_in_context_evaluators(
    config: RunConfig, tokenizer: Any, rows: int
) -> tuple[list[Evaluator], list[Callback]]:
    evaluators, _, callback = builders.build_icl_data_and_gauntlet(
        plain_copy(config.icl_tasks or config.icl_tasks_str),
        plain_copy(config.eval_gauntlet or config.eval_gauntlet_str),
        tokenizer,
        rows,
        config.icl_seq_len or config.max_seq_len,
        config.icl_subset_num_batches,
    )
    return evaluators, [callback] if callback else []


def warn_about_config_transforms() -> None:
    for name, transform in registry.config_transforms.get_all().items():
        if not transform.__module__.startswith("llmfoundry."):
            warnings.warn(
                f"The config transform '{name}' is not applied. Put its changes in the config.", stacklevel=2
            )
