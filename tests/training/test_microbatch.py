"""`device_train_microbatch_size: auto`: what the planner picks, and what happens when that is too much."""

from unittest import mock

import pytest
import torch
from composer.core import Callback

from foundry_ext.commands.check.plan import make_plan
from foundry_ext.commands.listing import shipped_yamls
from foundry_ext.config import load_config, parse_config
from foundry_ext.config.hardware import HARDWARE, Devices
from foundry_ext.config.placement import place_run
from foundry_ext.errors import TrainingError
from foundry_ext.parallel.start import start_runtime
from foundry_ext.training.planner import microbatch
from foundry_ext.training.resolve import resolve_run
from tests.support.observing import train_with
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*The plan goes on without it")
@pytest.mark.parametrize(("card", "rows"), [("h100", 128), ("a100-40gb", 64)])
def test_t5_base_takes_the_rows_that_the_card_has_room_for(card, rows):
    recipe = shipped_yamls()["recipes/t5_v1_1_base_c4"]
    config = load_config(recipe, ["tokenizer.name=./not-downloaded", "device=gpu"])
    assert make_plan(config, HARDWARE[card], Devices("cuda", 1, True)).placement.microbatch_size == rows


def size_where_the_second_rank_has_no_estimate(settings):
    config = parse_config(settings)
    run = resolve_run(config, lambda _: Devices("cuda", 2, True))
    by_tokens = run.placement.microbatch_size
    runtime = start_runtime(config, place_run(config, Devices("cpu", 2, False)))
    runtime.device_memory = lambda: 80 * 2**30
    if runtime.data_rank == 1:
        microbatch.summarize_model = mock.Mock(side_effect=OSError("config.json is unreadable"))
    microbatch.size_microbatch(run, runtime)
    return by_tokens, run.placement.microbatch_size


@pytest.mark.slow
def test_ranks_agree_on_a_size_when_one_cannot_estimate(tmp_path):
    config = tiny_config("llama", tmp_path, global_train_batch_size=4096, device_train_microbatch_size="auto")
    (by_tokens, first), (_, second) = run_ranks(size_where_the_second_rank_has_no_estimate, 2, config)
    assert first == second == by_tokens < 2048


class RunsOut(Callback):
    """In step 2, and only once some gradients have been added up."""

    def after_backward(self, state, logger):
        if state.timestamp.batch == 1 and len(state.batch["input_ids"]) > 2:
            raise torch.OutOfMemoryError("no room")


def test_a_step_that_runs_out_is_repeated_with_fewer_rows_and_the_same_result(tmp_path):
    train_with(tiny_config("llama", tmp_path, run_dir=str(tmp_path / "roomy")))
    with pytest.warns(UserWarning, match="Step 2 ran out of memory"):
        trainer = train_with(tiny_config("llama", tmp_path), build_metrics_processor_fn=lambda _: RunsOut())
    assert trainer.state.device_train_microbatch_size == 2
    for key in ("loss", "grad_norm", "tokens"):
        assert step_metrics(tmp_path / "run", key) == pytest.approx(
            step_metrics(tmp_path / "roomy", key), rel=1e-5
        )


def test_a_size_that_was_written_is_not_changed(tmp_path):
    config = tiny_config("llama", tmp_path, device_train_microbatch_size=8)
    with pytest.raises(TrainingError, match="Lower device_train_microbatch_size to 4"):
        train_with(config, build_metrics_processor_fn=lambda _: RunsOut())
