"""A run's evaluators: held-out text, and Foundry's in-context tasks."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from composer.core import Callback, DataSpec, Evaluator
from composer.utils import dist
from llmfoundry.utils.builders import build_icl_data_and_gauntlet

from foundry_ext.config import RunConfig
from foundry_ext.data.loaders import held_out_config
from foundry_ext.errors import ConfigError
from foundry_ext.models.metrics import is_in_context
from foundry_ext.parallel.runtime import Runtime


def build_loss_evaluators(
    config: RunConfig, model: Any, rows: int, build_loader: Callable[[Mapping[str, Any]], DataSpec]
) -> list[Evaluator]:
    if config.eval_loaders:
        loaders = {f"eval/{loader['label']}": loader for loader in config.eval_loaders}
    else:
        loader = config.eval_loader or held_out_config(config.train_loader)
        loaders = {"eval": loader} if loader else {}
    metric_names = [
        name for name, metric in model.get_metrics(is_train=False).items() if not is_in_context(metric)
    ]
    return [
        Evaluator(
            label=label,
            dataloader=build_loader({key: value for key, value in loader.items() if key != "label"}),
            metric_names=metric_names,
            device_eval_microbatch_size=rows,
        )
        for label, loader in loaders.items()
    ]


def build_in_context_evaluators(
    config: RunConfig, tokenizer: Any, is_encoder_decoder: bool, runtime: Runtime, rows: int
) -> tuple[list[Evaluator], list[Callback]]:
    tasks = config.icl_tasks or config.icl_tasks_str
    gauntlet = config.eval_gauntlet or config.eval_gauntlet_str
    if not tasks:
        if gauntlet:
            raise ConfigError("eval_gauntlet averages icl_tasks, and there are none. Add them, or remove it.")
        return [], []
    if is_encoder_decoder:
        raise ConfigError("icl_tasks need a decoder-only model. Remove them, and use an eval_loader.")
    # Foundry gives every process its own questions, which processes that work on one batch can't take.
    processes = dist.get_world_size()
    if processes > 1 and (runtime.data_size < processes or runtime.device_type == "xla"):
        raise ConfigError(
            "icl_tasks can't run under tensor or pipeline parallelism across processes, or on a TPU pod. "
            "Evaluate the exported model instead."
        )
    evaluators, _, callback = build_icl_data_and_gauntlet(
        copy.deepcopy(tasks),
        copy.deepcopy(gauntlet),
        tokenizer,
        rows,
        config.icl_seq_len or config.max_seq_len,
        config.icl_subset_num_batches,
    )
    return evaluators, [callback] if callback else []
