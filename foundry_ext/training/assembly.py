"""Assembles a run: spec → tokenizer, model, data → layout → optimizer → Trainer → run folder."""

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from composer.core import Callback, DataSpec
from composer.models import HuggingFaceModel
from composer.utils import reproducibility
from llmfoundry.callbacks import AsyncEval, HuggingFaceCheckpointer
from llmfoundry.utils.config_utils import log_dataset_uri

from foundry_ext.attention.select import print_attn_implementation
from foundry_ext.checkpoint.export.hf_folder import write_hf_folder
from foundry_ext.checkpoint.manager import Checkpoints
from foundry_ext.config import RunConfig
from foundry_ext.config.batch_sizes import default_microbatch_size
from foundry_ext.config.hardware import peak_flops
from foundry_ext.config.layout import check_layout
from foundry_ext.data.loaders import LoaderContext
from foundry_ext.data.tokenizer import build_tokenizer
from foundry_ext.errors import ConfigError
from foundry_ext.models.weights import weightless
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.ops.allocator import keeping_freed_memory
from foundry_ext.ops.products import fastest_products
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.parallel.start import start_runtime
from foundry_ext.spec import BaseModelArgs, TrainSpec
from foundry_ext.training import components, evaluation, report, run_folder
from foundry_ext.training.model_building import find_spec, model_args
from foundry_ext.training.plugins import load_plugins
from foundry_ext.training.progress import Progress, quiet_libraries
from foundry_ext.training.trainer import RuntimeTrainer

log = logging.getLogger(__name__)


def run(config: RunConfig) -> RuntimeTrainer:
    quiet_libraries()
    components.set_log_level(config)
    load_plugins(config)
    spec = find_spec(config)
    runtime = start_runtime(config)
    config = run_folder.with_run_name(config)
    run_dir = run_folder.run_dir_of(config)

    with contextlib.ExitStack() as stack:
        stack.enter_context(runtime.supervise())
        if runtime.device_type == "cpu":
            stack.enter_context(keeping_freed_memory())
            stack.enter_context(fastest_products())
        checkpoints = Checkpoints(config, run_dir, runtime)
        stack.callback(checkpoints.release)
        metrics_file = run_folder.MetricsFile(run_dir, runtime.is_main)
        trainer = _build_trainer(config, spec, runtime, metrics_file, checkpoints)
        checkpoints.restore(trainer)
        if runtime.is_main:
            run_folder.write_config(config, run_dir)
        if config.only_composer_checkpoint:
            checkpoints.save_now(trainer.state)
        elif config.only_hf_checkpoint:
            _only_hf_checkpointer(trainer.state.callbacks)._save_checkpoint(
                trainer.state, trainer.logger, upload_to_save_folder=True, register_to_mlflow=True
            )
        else:
            metrics_file.rewind(checkpoints.resume_step)
            _fit(trainer, config)
            _write_results(trainer, run_dir)
    return trainer


def _build_trainer(
    config: RunConfig, spec: TrainSpec, runtime: Runtime, metrics_file: Callback, checkpoints: Callback
) -> RuntimeTrainer:
    reproducibility.seed_all(config.seed)
    tokenizer = (spec.build_tokenizer_fn or build_tokenizer)(copy.deepcopy(config.tokenizer))
    args = model_args(spec, config, tokenizer)
    _refuse_unworkable_layout(config, spec, args, runtime)
    # Under `mixed` the reader sends one block at a time, so even it never holds the whole model.
    with weightless() if config.model.get("init_device") == "mixed" else contextlib.nullcontext():
        model = spec.cls.from_model_args(args)
    parameters = _parameter_count(model, args, config)
    if isinstance(model, HuggingFaceModelWithZLoss):
        if runtime.is_main:
            print_attn_implementation(model.config)
        if runtime.precision == "amp_fp16":
            model.warn_about_fp16()

    device_rows = config.global_train_batch_size // runtime.layout.data_size
    microbatch_rows = _microbatch_rows(config, runtime, device_rows)
    eval_rows = config.device_eval_batch_size or microbatch_rows
    logged = components.logged_config(
        config,
        {
            "n_gpus": runtime.layout.devices,
            "n_params": parameters,
            "precision": runtime.precision,
            "device_train_batch_size": device_rows,
            "device_train_microbatch_size": microbatch_rows,
            "device_train_grad_accum": -(-device_rows // microbatch_rows),
            "device_eval_batch_size": eval_rows,
        },
    )
    callbacks = components.build_callbacks(config, logged, runtime.device_type)
    if config.only_hf_checkpoint:
        _only_hf_checkpointer(callbacks)
    if spec.build_metrics_processor_fn is not None:
        callbacks.append(spec.build_metrics_processor_fn(config))

    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)

    def build_loader(rows: int, is_train: bool, loader_config: Mapping[str, Any]) -> DataSpec:
        context = LoaderContext(
            batch_size=rows * runtime.devices_per_slice,
            data_rank=runtime.data_rank,
            data_size=runtime.data_size,
            seed=config.seed,
            is_train=is_train,
            max_seq_len=config.max_seq_len,
            is_encoder_decoder=is_encoder_decoder,
            pin_memory=runtime.device_type == "cuda",
        )
        return spec.build_dataloader_fn(copy.deepcopy(loader_config), tokenizer, context)

    train_loader = build_loader(device_rows, True, config.train_loader)
    evaluators = []
    if not any(isinstance(callback, AsyncEval) for callback in callbacks):
        evaluators = evaluation.build_loss_evaluators(
            config,
            model,
            eval_rows * runtime.devices_per_slice,
            functools.partial(build_loader, eval_rows, False),
        )
        tasks, gauntlet = evaluation.build_in_context_evaluators(
            config, tokenizer, is_encoder_decoder, runtime, eval_rows * runtime.devices_per_slice
        )
        evaluators += tasks
        callbacks += gauntlet

    if runtime.layout.pipeline > 1 and spec.pipelining_fn is not None:
        spec.pipelining_fn(model, runtime, config)
    spec.parallelize_fn(model, runtime, config)

    progress = _progress(config, spec, runtime, parameters, microbatch_rows)
    # An export that fails must not cost the step's checkpoint, so it comes after.
    exporters = [callback for callback in callbacks if isinstance(callback, HuggingFaceCheckpointer)]
    others = [callback for callback in callbacks if callback not in exporters]
    trainer = RuntimeTrainer(
        runtime=runtime,
        model=model,
        loss_fn=spec.build_loss_fn(model, config),
        optimizers=spec.build_optimizers_fn(model, copy.deepcopy(config.optimizer)),
        schedulers=spec.build_lr_schedulers_fn(copy.deepcopy(config.scheduler)),
        algorithms=components.build_algorithms(config),
        callbacks=[*others, metrics_file, progress, checkpoints, *exporters],
        loggers=components.build_loggers(config),
        profiler=components.build_profiler(config),
        train_dataloader=train_loader,
        eval_dataloader=evaluators or None,
        device_train_microbatch_size=microbatch_rows,
        progress_bar=False,
        **{key: getattr(config, key) for key in _KEYS_THAT_COMPOSER_TAKES},
    )
    if config.log_config:
        trainer.logger.log_hyperparameters(logged)
    log_dataset_uri(logged)
    return trainer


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


def _refuse_unworkable_layout(
    config: RunConfig, spec: TrainSpec, args: BaseModelArgs, runtime: Runtime
) -> None:
    """Before any weights are read."""
    layout = runtime.layout
    head_counts: Mapping[str, int] = {}
    block_count = 0
    if layout.pipeline > 1 and spec.pipelining_fn is None:
        raise ConfigError(f"{spec.name} has no pipelining_fn. Set parallelism.pipeline to 1.")
    if layout.tensor > 1 or layout.pipeline > 1:
        with weightless(), warnings.catch_warnings(action="ignore"):
            outline = spec.cls.from_model_args(args)
        if not getattr(outline, "fuses_head", False):
            raise ConfigError(
                f"Tensor and pipeline parallelism need one of our wrappers with a plain linear head, which "
                f"this {spec.name} lacks. Use parallelism.replicate or parallelism.shard."
            )
        head_counts, block_count = outline.head_counts(), sum(map(len, outline.block_lists()))
    check_layout(
        layout,
        head_counts=head_counts,
        block_count=block_count,
        global_batch_size=config.global_train_batch_size,
        microbatch_size=config.device_train_microbatch_size,
    )


def _parameter_count(model: Any, args: BaseModelArgs, config: RunConfig) -> int:
    if isinstance(model, HuggingFaceModelWithZLoss):
        return args.get_nparams_and_flops(model, config.max_seq_len)[0]
    return sum(parameter.numel() for parameter in model.parameters())


def _microbatch_rows(config: RunConfig, runtime: Runtime, device_rows: int) -> int:
    if isinstance(config.device_train_microbatch_size, int):
        return min(config.device_train_microbatch_size, device_rows)
    return default_microbatch_size(
        device_rows, config.max_seq_len, runtime.device_type, runtime.layout.pipeline
    )


def _progress(
    config: RunConfig, spec: TrainSpec, runtime: Runtime, parameters: int, microbatch_rows: int
) -> Progress:
    source = config.model.get("flavor") or config.model.get("pretrained_model_name_or_path") or ""
    header = {
        "Model": f"{spec.name} {source}".strip() + f", {parameters:,} parameters",
        "Devices": f"{runtime.describe()}, {runtime.layout}, {runtime.precision}",
        "Batch": f"{config.global_train_batch_size} × {config.max_seq_len} tokens, "
        f"{microbatch_rows} at a time on each device",
        "Folder": str(run_folder.run_dir_of(config)),
    }
    peak = peak_flops(runtime.device_name(), runtime.precision)
    return Progress(header, peak * runtime.layout.devices if peak else None, config)


def _only_hf_checkpointer(callbacks: list[Callback]) -> Any:
    found = [callback for callback in callbacks if isinstance(callback, HuggingFaceCheckpointer)]
    if len(found) != 1:
        raise ConfigError("only_hf_checkpoint needs the hf_checkpointer callback. Add it under callbacks.")
    return found[0]


def _fit(trainer: RuntimeTrainer, config: RunConfig) -> None:
    state = trainer.state
    if state.timestamp >= state.max_duration:
        if trainer.runtime.is_main:
            log.info(
                "This run is finished, at step %d. Raise max_duration to train on.",
                int(state.timestamp.batch),
            )
        return
    if config.eval_first and state.timestamp.batch == 0:
        if state.evaluators:
            trainer.eval()
        else:
            warnings.warn("eval_first has nothing to evaluate: add an eval_loader.", stacklevel=1)
    trainer.fit()


def _write_results(trainer: RuntimeTrainer, run_dir: Path) -> None:
    results = {"Metrics": run_dir / "metrics.jsonl"}
    if isinstance(trainer.state.model, HuggingFaceModel):
        results["Model"] = run_dir / "hf"
        write_hf_folder(trainer.state.model, trainer.runtime, results["Model"])
    if trainer.runtime.is_main:
        if results["Metrics"].exists():
            results["Curves"] = run_dir / "report.png"
            report.draw([run_dir], results["Curves"])
        for name, path in results.items():
            log.info("%-8s %s", name, path)
