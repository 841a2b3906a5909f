"""Steps that the device leaves out by itself, against a CPU that decides on the host."""

import math

import pytest
import torch
from composer.core import Callback

from foundry_ext.errors import TrainingError
from tests.support.observing import train_with
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, tiny_config
from tests.support.wrappers import assert_same_weights, assert_tensors_close

pytestmark = [pytest.mark.slow, pytest.mark.xla]


class Faults(Callback):
    """Spoils the gradient in steps 1, 3 and 7, and sets a limit that step 5's loss exceeds."""

    def __init__(self):
        self.seen = {}

    def after_backward(self, state, logger):
        factor = {1: math.nan, 3: math.inf, 7: math.nan}.get(int(state.timestamp.batch) + 1, 1.0)
        gradient = list(state.model.parameters())[3].grad
        gradient.mul_(torch.tensor([factor, 0.0]).to(gradient.device)[0])

    def batch_end(self, state, logger):
        self.state, step = state, int(state.timestamp.batch)
        limits = (1.0 if step == 4 else math.inf, math.inf)
        state.when_read(lambda: setattr(state, "update_limits", limits))
        self.seen[step] = [
            state.step_record.get("step"),
            state.train_metric_values.get("LanguageCrossEntropy"),
        ]
        self.accepts_late_steps = step != 5
        if step == 6:
            self.before_last = self.weights()

    def weights(self):
        return {name: value.detach().cpu().clone() for name, value in self.state.model.named_parameters()}


def faulty_run(folder, device):
    """To step 3, which is skipped and then saved; and on from that checkpoint until step 7 stops it."""
    faults = Faults()
    settings = {
        "device": device,
        "model__config_overrides": {"num_hidden_layers": 1},
        "max_skipped_steps": 2,
        "save_interval": "3ba",
        "optimizer": {"name": "decoupled_adamw", "lr": 0.01},
    }
    hooks = {"build_metrics_processor_fn": lambda _: faults}
    train_with(tiny_config("llama", folder, max_duration="3ba", **settings), **hooks).close()
    with pytest.raises(TrainingError, match="Step 7 is not finite"):
        train_with(tiny_config("llama", folder, max_duration="9ba", **settings), **hooks)
    steps = {int(state["step"]) for state in faults.state.optimizers[0].state.values()}
    return faults.seen, faults.before_last, faults.weights(), steps


def test_skipped_steps_leave_weights_moments_and_counts_as_on_a_cpu(tmp_path):
    ((seen, before_last, weights, steps),) = run_ranks(faulty_run, 1, tmp_path / "xla", "xla")
    ((_, _, expected, _),) = run_ranks(faulty_run, 1, tmp_path / "cpu", "cpu")
    assert steps == {3}
    assert_same_weights(weights, before_last)
    assert_tensors_close(weights, expected, tolerance=1e-3)
    records, cpu_records = (read_metrics(tmp_path / device / "run") for device in ("xla", "cpu"))
    assert [record["step"] for record in records if record.get("skipped")] == [1, 3, 5]
    for record, cpu_record in zip(records, cpu_records, strict=True):
        assert record == pytest.approx({**cpu_record, "step_seconds": record["step_seconds"]}, abs=1e-4)
    # A callback that accepts late steps sees the one before. Any other sees the step that has just ended.
    assert seen[5] == pytest.approx([4, records[3]["cross_entropy"]])
    assert seen[6] == pytest.approx([6, records[5]["cross_entropy"]])
