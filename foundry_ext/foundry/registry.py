"""Look up and build the parts in Foundry's registries."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from composer.core import Callback, Evaluator
from llmfoundry import registry
from llmfoundry.data import StreamingTextDataset
from llmfoundry.data.finetuning import dataloader as finetuning
from llmfoundry.utils import builders
from llmfoundry.utils.config_utils import log_dataset_uri
from streaming import StreamingDataset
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


def dataset_keys(loader: str) -> set[str]:
    """The `dataset` keys of Foundry's `text` or `finetuning` loader, which drops or only logs any other."""
    if loader == "text":
        readers = [StreamingTextDataset, StreamingDataset]
        keys = {"mlm_probability", "seq_parallel_replication"}
        keys |= {f"override_{token}_token_id_mismatch_error" for token in ("bos", "eos")}
    else:
        readers = [finetuning.dataset_constructor.streaming_dataset_class, finetuning._validate_config]
        keys = set(finetuning._ALLOWED_DATASET_KEYS)
    keys |= {name for reader in readers for name in inspect.signature(reader).parameters}
    return keys - {"tokenizer", "batch_size", "kwargs", "allowed_dataset_keys"} | {
        "bos_token_id",
        "eos_token_id",
    }


def refuse_config_transforms() -> None:
    for name, transform in registry.config_transforms.get_all().items():
        if not transform.__module__.startswith("llmfoundry."):
            raise ConfigError(
                f"A plugin registers the config transform '{name}', which this run would not apply. "
                "Write its changes in the config, and take it out of the plugin."
            )
