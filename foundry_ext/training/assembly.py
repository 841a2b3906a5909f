"""Assemble a resolved run into a Trainer: model → data → parallelize → optimizer → callbacks."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

from composer.core import Callback, DataSpec, Evaluator
from composer.models import ComposerModel
from composer.utils import dist, reproducibility

from foundry_ext import foundry
from foundry_ext.attention.select import print_attn_implementation
from foundry_ext.checkpoint.checkpointer import Checkpointer
from foundry_ext.checkpoint.preemption import Preemption
from foundry_ext.config.hardware import peak_flops
from foundry_ext.config.layout import check_layout
from foundry_ext.config.sections import LoaderSection
from foundry_ext.data.loaders import LoaderContext, held_out_sections, reads_preferences
from foundry_ext.errors import ConfigError
from foundry_ext.models.description import describe
from foundry_ext.models.metrics import is_in_context
from foundry_ext.models.weights import weightless
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.training import components, loggers
from foundry_ext.training.diagnostics import named_blocks
from foundry_ext.training.own_loss import EvaluatedTerms, MeanCheck
from foundry_ext.training.progress import Progress
from foundry_ext.training.resolve import ResolvedRun
from foundry_ext.training.run_folder import run_dir_of
from foundry_ext.training.specs import TrainSpec
from foundry_ext.training.state import RunState
from foundry_ext.training.trainer import RuntimeTrainer

_KEYS_THAT_COMPOSER_TAKES = (
    "run_name",
    "seed",
    "max_duration",
    "train_subset_num_batches",
    "eval_interval",
    "eval_subset_num_batches",
    "spin_dataloaders",
    "accumulate_train_batch_on_tokens",
    "python_log_level",
    "dist_timeout",
)


def build_trainer(
    run: ResolvedRun,
    runtime: Runtime,
    spikes: Callback,
    judges: Sequence[Callback],
    metrics_file: Callback,
    checkpointer: Checkpointer,
    preemption: Preemption,
    check_figures: Callable[[RunState], None],
) -> RuntimeTrainer:
    config, spec = run.config, run.spec
    reproducibility.seed_all(config.seed)
    model, parameters = _build_model(run, runtime)
    if isinstance(model, HuggingFaceModelWithZLoss):
        model.weights.skip(checkpointer.start.overwritten(model))
    if config.diagnostics_every:
        named_blocks(model)  # refuses a model that has none
    logged = components.logged_config(config, run.placement, parameters)
    callbacks, exporters = components.build_callbacks(config, logged, runtime.device_type)
    if spec.build_metrics_processor_fn is not None:
        callbacks.append(spec.build_metrics_processor_fn(config))
    train_loader = _build_loader(run, runtime, model, config.train_loader, is_train=True)
    has_own_loss = describe(model).has_own_loss
    if reads_preferences(train_loader) and not has_own_loss and spec.build_loss_fn is TrainSpec.build_loss_fn:
        raise ConfigError(
            f"{spec.name} has no use for the data's rejected responses. Train a subclass with its own loss, "
            "or set dataset.response_field: chosen."
        )
    evaluators: list[Evaluator] = []
    if not any(foundry.is_instance(callback, "AsyncEval") for callback in callbacks):
        tasks, gauntlet = _in_context_evaluators(run, runtime, model)
        evaluators = _loss_evaluators(run, runtime, model) + tasks
        callbacks += gauntlet
    if config.eval_generate:
        from foundry_ext.training.generation_metrics import GenerationMetrics

        callbacks.insert(0, GenerationMetrics(run, runtime, evaluators))

    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}  # before any cut
    if runtime.layout.pipeline > 1 and spec.pipelining_fn is not None:
        spec.pipelining_fn(model, runtime, config)
    spec.parallelize_fn(model, runtime, config)
    optimizer = run.build_optimizer(model)
    runtime.adopt_optimizer(optimizer)
    trained = [name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad]
    trainable = sum(sizes.get(name, 0) for name in set().union(*runtime.ranks.gather(trained)))
    progress = _progress(run, runtime, parameters, trainable, train_loader)
    loss_fn = spec.build_loss_fn(model, config)
    if has_own_loss:
        if not config.accumulate_train_batch_on_tokens:
            model.mean_over = "rows"
        own = [MeanCheck(runtime, train_loader, loss_fn), EvaluatedTerms(runtime, check_figures)]
        callbacks = [*own, *callbacks]
    trainer = RuntimeTrainer(
        runtime=runtime,
        model=model,
        loss_fn=loss_fn,
        optimizers=optimizer,
        schedulers=run.build_scheduler(),
        algorithms=components.build_all("algorithm", config.algorithms),
        # An export that fails must not cost the step's checkpoint, so exporters come last.
        callbacks=[
            spikes,
            *callbacks,
            *judges,
            metrics_file,
            progress,
            checkpointer,
            preemption,
            *exporters,
        ],
        loggers=loggers.build_loggers(config.loggers, run_dir_of(config)),
        profiler=components.build_profiler(config.profiler),
        train_dataloader=train_loader,
        eval_dataloader=evaluators or None,
        device_train_microbatch_size=run.placement.microbatch_size,
        max_skipped_steps=config.max_skipped_steps,
        progress_bar=False,
        **{key: getattr(config, key) for key in _KEYS_THAT_COMPOSER_TAKES},
    )
    if text := trainer.step.device_step.describe():
        progress.print_header_line("Step", text)
    trainer.parameter_count = parameters
    if config.log_config:
        trainer.logger.log_hyperparameters(logged)
    if foundry.is_loaded():
        from foundry_ext.foundry.registry import log_dataset_uri

        log_dataset_uri(logged)
    return trainer


def _build_model(run: ResolvedRun, runtime: Runtime) -> tuple[Any, int]:
    """The model and its number of parameters. An unfit layout is refused before weights are read."""
    config, layout = run.config, runtime.layout
    args = run.model_args(run.tokenizer)
    limits = None
    if layout.devices > layout.data_size:
        with weightless(), warnings.catch_warnings(action="ignore"):
            limits = run.split_limits(cast(ComposerModel, run.spec.cls.from_model_args(args)))
    check_layout(layout, limits, config.global_train_batch_size, config.device_train_microbatch_size)
    # Under `mixed` the first rank sends one block at a time, so even it never holds the whole model.
    with weightless() if config.model.options.init_device == "mixed" else contextlib.nullcontext():
        model = cast(ComposerModel, run.spec.cls.from_model_args(args))
    if not isinstance(model, HuggingFaceModelWithZLoss):
        return model, sum(parameter.numel() for parameter in model.parameters())
    if runtime.is_main:
        print_attn_implementation(model.config)
    if runtime.precision == "amp_fp16":
        model.check_fp16()
    return model, args.get_nparams_and_flops(model, config.max_seq_len)[0]


def _build_loader(
    run: ResolvedRun, runtime: Runtime, model: Any, section: LoaderSection, is_train: bool
) -> DataSpec:
    rows = run.placement.batch_size if is_train else run.placement.eval_batch_size
    context = LoaderContext(
        batch_size=rows * runtime.devices_per_slice,
        data_rank=runtime.data_rank,
        data_size=runtime.data_size,
        seed=run.config.seed,
        is_train=is_train,
        max_seq_len=run.config.max_seq_len,
        max_duration=run.config.max_duration,
        epoch_batches=run.config.train_subset_num_batches,
        is_encoder_decoder=describe(model).is_encoder_decoder,
        pin_memory=runtime.device_type == "cuda",
    )
    return run.build_loader(section, context)


def _loss_evaluators(run: ResolvedRun, runtime: Runtime, model: Any) -> list[Evaluator]:
    config = run.config
    if config.eval_loaders:
        sections = {f"eval/{section.label}": section for section in config.eval_loaders}
    else:
        sections = (
            {"eval": config.eval_loader} if config.eval_loader else held_out_sections(config.train_loader)
        )
    metrics = model.get_metrics(is_train=False)
    return [
        Evaluator(
            label=label,
            dataloader=_build_loader(run, runtime, model, section.unlabelled(), is_train=False),
            metric_names=[name for name, metric in metrics.items() if not is_in_context(metric)],
            device_eval_microbatch_size=run.placement.eval_batch_size * runtime.devices_per_slice,
        )
        for label, section in sections.items()
    ]


def _in_context_evaluators(
    run: ResolvedRun, runtime: Runtime, model: Any
) -> tuple[list[Evaluator], list[Callback]]:
    config = run.config
    if not (config.icl_tasks or config.icl_tasks_str):
        if config.eval_gauntlet or config.eval_gauntlet_str:
            raise ConfigError("eval_gauntlet averages icl_tasks, and there are none. Add them, or remove it.")
        return [], []
    if describe(model).is_encoder_decoder:
        raise ConfigError("icl_tasks need a decoder-only model. Remove them, and use an eval_loader.")
    # Foundry gives every process its own questions, which processes that work on one batch can't take.
    if dist.get_world_size() > 1 and not runtime.ranks_take_own_batches:
        raise ConfigError(
            "icl_tasks can't run under tensor or pipeline parallelism across processes, under context "
            "parallelism, or on a TPU pod. Evaluate the exported model instead."
        )
    from foundry_ext.foundry.registry import build_in_context_evaluators

    rows = run.placement.eval_batch_size * runtime.devices_per_slice
    return build_in_context_evaluators(config, run.tokenizer, rows)


def _progress(
    run: ResolvedRun, runtime: Runtime, parameters: int, trainable: int, loader: DataSpec
) -> Progress:
    streams = getattr(getattr(loader, "dataloader", None), "summary", [])
    config = run.config
    size = f"{parameters:,} parameters"
    if 0 < trainable < parameters:
        size += f", of which {trainable:,} are trained"
    header = {
        "Model": f"{run.model_name}, {size}",
        "Devices": f"{runtime.describe()}, {runtime.layout}, {runtime.precision}",
        "Batch": f"{config.global_train_batch_size} × {config.max_seq_len} tokens, "
        f"{run.placement.microbatch_size} at a time on each device",
        **({"Data": "\n".join(streams)} if streams else {}),
        "Folder": str(run_dir_of(config)),
    }
    peak = peak_flops(runtime.device_name(), runtime.precision)
    # Foundry's defaults for these would hide the bar and print every step, so only written values count.
    console = {"progress_bar", "log_to_console", "console_log_interval"} & config.model_fields_set
    return Progress(
        header, peak and peak * runtime.layout.devices, **{k: getattr(config, k) for k in console}
    )
