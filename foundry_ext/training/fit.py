"""Take a run from its config to its results: resolve, assemble, resume, train and export."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Callable

from composer.models import HuggingFaceModel

from foundry_ext.checkpoint.checkpointer import Checkpointer
from foundry_ext.checkpoint.export.hf_folder import write_hf_folder
from foundry_ext.checkpoint.live_run import base_model, train_loader
from foundry_ext.checkpoint.load.migrations import keep_foundrys_loader
from foundry_ext.checkpoint.preemption import Preemption
from foundry_ext.checkpoint.resume import resume, roll_back
from foundry_ext.config import RunConfig
from foundry_ext.data.loaders import adopt_chat_format
from foundry_ext.models.description import describe
from foundry_ext.models.sentinels import LEGACY_SENTINELS
from foundry_ext.parallel.start import find_devices, start_runtime
from foundry_ext.training import components, loggers, run_folder
from foundry_ext.training.assembly import build_trainer
from foundry_ext.training.best import KeepBest
from foundry_ext.training.console import forgiving_console
from foundry_ext.training.library_noise import quiet_libraries
from foundry_ext.training.planner.microbatch import size_microbatch
from foundry_ext.training.resolve import resolve_run
from foundry_ext.training.run_log import RunLog
from foundry_ext.training.spikes import LossSpikes, RollBack
from foundry_ext.training.state import RunState
from foundry_ext.training.stopping import RememberedStop, resolve_monitors
from foundry_ext.training.trainer import LoaderFailed, RuntimeTrainer

log = logging.getLogger(__name__)


@forgiving_console()
def fit(
    config: RunConfig, *, exports: bool = True, **spec_functions: Callable[..., object]
) -> RuntimeTrainer:
    """Start the run or continue it, and return its Trainer once it has ended.

    Args:
        config: The run's settings.
        exports: Whether to write the final model and the report.
        spec_functions: Replace the TrainSpec's functions of the same names, for this run.
    """
    quiet_libraries()
    if config.python_log_level is not None:
        for library in ("foundry_ext", "llmfoundry", "streaming"):  # the Trainer sets Composer's
            logging.getLogger(library).setLevel(config.python_log_level.upper())
    run = resolve_run(config, find_devices, to_train=True)
    if spec_functions:
        run.spec = dataclasses.replace(run.spec, **spec_functions)  # type: ignore[arg-type]
    runtime = start_runtime(config, run.placement)
    config = run.config = run_folder.with_run_name(config)
    run_dir = run_folder.run_dir_of(config)
    with contextlib.ExitStack() as stack:
        stack.enter_context(runtime.supervise())
        stack.enter_context(runtime.tuned())
        stack.enter_context(runtime.determinism())
        checkpointer = stack.enter_context(Checkpointer(config, run_dir, runtime))
        preemption = stack.enter_context(Preemption(checkpointer, runtime))
        runtime.config = checkpointer.config  # which the export reads
        if checkpointer.start.has_legacy_sentinels:
            run.tokenizer.init_kwargs[LEGACY_SENTINELS] = True
        if checkpointer.start.continues and checkpointer.start.saved:
            keep_foundrys_loader(config, checkpointer.start.saved)
        metrics_file = run_folder.MetricsFile(run_dir, runtime.is_main)
        size_microbatch(run, runtime)
        spikes = LossSpikes(config.loss_spikes)
        best, stop = KeepBest(checkpointer), RememberedStop(checkpointer)
        judges = [best, stop] if config.keep_best else [stop]

        def check_figures(state: RunState) -> None:
            resolve_monitors(state)
            if config.keep_best:
                best.check(state)

        trainer = build_trainer(
            run, runtime, spikes, judges, metrics_file, checkpointer, preemption, check_figures
        )
        stack.enter_context(loggers.closing_loggers(trainer))
        if not describe(trainer.state.model).has_own_loss:  # whose terms aren't known until it has run
            check_figures(trainer.state)
        adopt_chat_format(base_model(trainer.state.model), run.tokenizer, train_loader(trainer.state))
        resume(trainer, checkpointer)
        if not checkpointer.start.continues:  # The steps before load_path may have had other data.
            spikes.forget()
            best.forget()
            stop.reason = None
        if runtime.is_main:
            run_folder.write_config(config, run_dir)
            run_folder.write_sizes(trainer.parameter_count, run_dir)
        if config.only_composer_checkpoint:
            checkpointer.save_now(trainer.state)
        elif config.only_hf_checkpoint:
            components.hf_checkpointers(trainer.state.callbacks)[0]._save_checkpoint(
                trainer.state, trainer.logger, upload_to_save_folder=True, register_to_mlflow=True
            )
        else:
            metrics_file.rewind(checkpointer.start.step)
            loggers.rewind(trainer.logger, checkpointer.start.step)
            if config.loss_spikes == "rollback":
                checkpointer.save_now(trainer.state)  # unless it has just been loaded
            duration = trainer.state.max_duration
            while not stop.reason and (rollback := _train(trainer, checkpointer, config.eval_first)):
                # What the abandoned steps decided is undone with them.
                trainer.state.max_duration = duration
                trainer.state.stop_reason = stop.reason = None
                best.forget()
                _roll_back(rollback, trainer, spikes, checkpointer, metrics_file)
            if stop.reason and runtime.is_main:
                log.info(
                    "This run stopped at step %d, because %s. To train on, change patience or the callback.",
                    int(trainer.state.timestamp.batch),
                    stop.reason,
                )
            if exports:
                _write_results(trainer, checkpointer, best)
    return trainer


def _train(trainer: RuntimeTrainer, checkpointer: Checkpointer, eval_first: bool) -> RollBack | None:
    """Train to the end, or until a spike calls for a rollback."""
    state = trainer.state
    step = int(state.timestamp.batch)
    if state.timestamp >= state.max_duration:
        if trainer.runtime.is_main:
            log.info("This run is finished, at step %d. Raise max_duration to train on.", step)
        return None
    try:
        if eval_first and step == 0:
            if state.evaluators:
                trainer.eval()
                checkpointer.save_if_changed(state)
            else:
                warnings.warn("eval_first has nothing to evaluate: add an eval_loader.", stacklevel=1)
        trainer.fit()
        checkpointer.save_if_changed(state)  # Composer's last evaluation may follow its last save.
        return None
    except RollBack as rollback:
        return rollback.with_traceback(None)  # Its frames hold the loader's workers.
    except LoaderFailed as raised:
        failure = raised
    if state.timestamp.batch > 0:
        checkpointer.save_now(state, is_mid_step=failure.is_mid_step)
        if trainer.runtime.is_main and checkpointer.folder.accepts_saves:
            log.error("A loader failed after step %d, which is saved.", int(state.timestamp.batch))
    trainer.runtime.ranks.each(failure.raise_own_error)
    raise failure  # not reached, since some rank has an error


def _roll_back(
    rollback: RollBack,
    trainer: RuntimeTrainer,
    spikes: LossSpikes,
    checkpointer: Checkpointer,
    metrics_file: run_folder.MetricsFile,
) -> None:
    decided = spikes.rollbacks
    spikes.forget()
    step = roll_back(trainer, checkpointer, rollback.first, rollback.last)
    spikes.rollbacks = decided
    checkpointer.save_now(trainer.state)  # so that a resume leaves out the same steps
    metrics_file.rewind(step)
    loggers.rewind(trainer.logger, step)
    steps = f"{max(rollback.first, step + 1)} to {rollback.last}"
    warnings.warn(f"{rollback} back to step {step}, to go on without steps {steps}.", stacklevel=1)


def _write_results(trainer: RuntimeTrainer, checkpointer: Checkpointer, keeper: KeepBest) -> None:
    from foundry_ext.training.report import draw  # matplotlib would delay the first step

    run_dir, best, checkpoint = checkpointer.run_dir, keeper.best, None
    if best and best["step"] != int(trainer.state.timestamp.batch):
        checkpoint = checkpointer.find_best(best["folder"])
    if keeper.figure and trainer.runtime.is_main:
        if best:
            log.info("%-8s step %d, with %s %.5g", "Best", best["step"], keeper.figure, best["value"])
        else:
            log.info("%-8s none: no %s has been measured, so the last step is used", "Best", keeper.figure)
    results = {"Metrics": run_dir / "metrics.jsonl"}
    if isinstance(trainer.state.model, HuggingFaceModel):
        results["Model"] = run_dir / "hf"
        write_hf_folder(trainer.state.model, trainer.runtime, results["Model"], checkpoint)
    if trainer.runtime.is_main:
        if results["Metrics"].exists():
            results["Curves"] = run_dir / "report.png"
            draw([RunLog.read(run_dir)], results["Curves"])
        for name, path in results.items():
            log.info("%-8s %s", name, path)
