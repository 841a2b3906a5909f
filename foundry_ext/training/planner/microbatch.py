"""`device_train_microbatch_size: auto` on a GPU: the most rows that fit its memory."""

import logging
import warnings
from dataclasses import replace

from foundry_ext.config import RunConfig
from foundry_ext.config.hardware import DEVICE_TYPES
from foundry_ext.config.placement import Placement
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.training.planner.memory import Footprint, step_memory
from foundry_ext.training.planner.model_summary import summarize_model
from foundry_ext.training.resolve import ResolvedRun

log = logging.getLogger(__name__)

# Less than `check` allows: among several ranks, a size that runs out ends the run.
_USABLE_MEMORY = 0.8


def size_microbatch(run: ResolvedRun, runtime: Runtime) -> None:
    """Fit the run's microbatch to the runtime's devices. All ranks must call this."""
    memory = runtime.device_memory()
    if memory is None or not _is_sized_by_memory(run.config, run.placement):
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            footprint = summarize_model(run).footprint
    except Exception as error:  # A plugin's model may need values. A real mistake shows when it is built.
        log.info("The model's memory can't be estimated (%s), so the microbatch goes by tokens.", error)
    else:
        run.placement = with_fitting_microbatch(run.config, run.placement, footprint, memory)
    # The estimate reads files, so it may fail on one rank alone. Unequal numbers of passes would hang.
    run.placement = replace(
        run.placement,
        microbatch_size=runtime.least_over_ranks(run.placement.microbatch_size),
        eval_batch_size=runtime.least_over_ranks(run.placement.eval_batch_size),
    )


def with_fitting_microbatch(config: RunConfig, run: Placement, model: Footprint, memory: int) -> Placement:
    if not _is_sized_by_memory(config, run):
        return run

    def fits(rows: int) -> bool:
        parts = step_memory(model, config, replace(run, microbatch_size=rows))
        return sum(parts.values()) <= _USABLE_MEMORY * memory

    most = DEVICE_TYPES[run.device_type].planned_tokens // config.max_seq_len
    if run.layout.pipeline > 1:  # A pipeline idles less with many small microbatches.
        most = run.microbatch_size
    rows = next((rows for rows in range(most, 0, -1) if run.batch_size % rows == 0 and fits(rows)), 1)
    # Evaluation may build whole logits, which the estimate leaves out, so its batch doesn't grow.
    evaluated = config.device_eval_batch_size or min(rows, run.eval_batch_size)
    return replace(run, microbatch_size=rows, eval_batch_size=evaluated)


def _is_sized_by_memory(config: RunConfig, run: Placement) -> bool:
    is_auto = not isinstance(config.device_train_microbatch_size, int)
    return is_auto and run.batch_size > 1 and DEVICE_TYPES[run.device_type].planned_tokens > 0
