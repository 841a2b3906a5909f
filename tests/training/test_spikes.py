"""Runs that meet a planted run of garbage documents, or a learning rate that is far too high."""

import json
import math
import random
import string

import pytest
import torch
from composer.core import Callback

from foundry_ext import train
from foundry_ext.errors import TrainingError
from foundry_ext.training.spikes import limits
from tests.support.checkpoints import curve, exit_code, exit_codes, names_in, saved_tensors
from tests.support.configs import VALID, mistakes
from tests.support.faults import CODE_PATHS
from tests.support.observing import train_with
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, saved_corpus, step_metrics, tiny_config
from tests.support.stand_ins import saved_shards

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is a spike")


def spikes(run_dir):
    return {record["step"]: record["spike"] for record in read_metrics(run_dir) if "spike" in record}


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_falling_curve_stays_within_its_limits_and_a_jump_does_not(seed):
    rng, history = random.Random(seed), []
    for step in range(1500):
        loss, norm = 2 + 9 / math.sqrt(1 + step / 10) + rng.gauss(0, 0.1), rng.lognormvariate(0, 0.3)
        most_loss, most_norm = limits(history[-64:])
        assert loss < most_loss and norm < most_norm
        assert step < 200 or (most_loss < loss + 1.5 and most_norm < 40)
        history.append((loss, norm))


@pytest.mark.parametrize("setting", ["save_weights_only=true", "save_num_checkpoints_to_keep=0"])
def test_rollback_without_checkpoints_is_refused(tmp_path, setting):
    [mistake] = mistakes(tmp_path, VALID, "loss_spikes=rollback", setting)
    assert f"rollback needs whole checkpoints. Remove {setting.partition('=')[0]}" in mistake


def with_garbage(folder, name, **changes):
    """Read in order, so that the garbage lies in steps 41 to 45."""
    path = folder / "planted.txt"
    if not path.exists():
        clean = " ".join(
            json.loads(line)["text"] for line in saved_corpus(folder, 400).read_text().splitlines()
        )
        garbage = "".join(random.Random(0).choices(string.ascii_uppercase + string.digits, k=500))
        path.write_text(clean[:5200] + garbage + clean[5200:])
    settings = {
        "run_dir": str(folder / name),
        "max_duration": "56ba",
        "global_train_batch_size": 4,
        "optimizer__lr": 1e-2,
        "model__config_overrides": {"num_hidden_layers": 1},
        "train_loader__dataset": {"path": str(path), "shuffle": False, "eval_fraction": 0},
        "code_paths": CODE_PATHS,
    }
    return tiny_config("llama", folder, **settings | changes)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    with pytest.warns(UserWarning, match="Step 41 is a spike: its loss"):
        train(with_garbage(folder, "warn"))
    train(with_garbage(folder, "rollback", loss_spikes="rollback", save_interval="20ba"))
    return folder


@pytest.mark.slow
def test_a_warning_changes_nothing_and_skipping_spares_the_model(planted, monkeypatch):
    train(with_garbage(planted, "skip", loss_spikes="skip"))
    monkeypatch.setattr("foundry_ext.training.spikes.limits", lambda history: (math.inf, math.inf))
    train(with_garbage(planted, "blind"))
    assert step_metrics(planted / "warn", "loss") == step_metrics(planted / "blind", "loss")
    assert spikes(planted / "skip") == dict.fromkeys(range(41, 46), "skip")
    assert [record["step"] for record in curve(planted / "skip") if record.get("skipped")] == [*range(41, 46)]
    after = {
        name: sum(step_metrics(planted / name, "loss")[45:]) / 11 for name in ("warn", "skip", "rollback")
    }
    assert max(after["skip"], after["rollback"]) < after["warn"] - 0.05


@pytest.mark.slow
def test_a_rollback_steps_over_the_garbage_and_the_batch_before_it(planted):
    assert spikes(planted / "rollback") == dict.fromkeys(range(40, 46), "rollback")
    assert step_metrics(planted / "rollback", "step") == [*range(1, 57)]
    assert curve(planted / "rollback")[:39] == curve(planted / "warn")[:39]
    # Step 40 had been saved with its update, and has been saved again without.
    counts = {
        name: saved_tensors(planted / f"rollback/checkpoints/{name}") for name in ("ep0-ba40", "ep0-ba56")
    }
    steps = [
        {int(value) for key, value in each.items() if key.endswith("['step']")} for each in counts.values()
    ]
    assert steps == [{39}, {50}]


@pytest.mark.slow
def test_stops_and_rotation_change_no_decision(planted):
    stopping = {"callbacks": {"send_signal": {"steps": [30, 43]}}, "save_num_checkpoints_to_keep": 1}
    config = with_garbage(planted, "stopped", loss_spikes="rollback", save_interval="40ba", **stopping)
    assert exit_codes([config, config]) == [143, 143]
    assert exit_code({**config, "callbacks": None}) == 0
    assert curve(planted / "stopped") == curve(planted / "rollback")
    torch.testing.assert_close(
        *(saved_tensors(planted / run) for run in ("stopped", "rollback")), rtol=0, atol=0
    )
    assert len(names_in(planted / "stopped/checkpoints")) == 4


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), (1, "xla")])
def test_ranks_and_a_device_that_is_read_late_decide_alike(planted, ranks, device):
    if device == "xla":
        pytest.importorskip("torch_xla")
    config = with_garbage(
        planted, device, loss_spikes="rollback", load_path=str(planted / "rollback/checkpoints/ep0-ba20")
    )
    config |= {"device": device, "max_duration": "47ba"}
    assert run_ranks(exit_code, ranks, config, env={"CPU_NUM_DEVICES": "2"}) == [0] * ranks
    assert spikes(planted / device) == spikes(planted / "rollback")
    expected = step_metrics(planted / "rollback", "loss")[20:47]
    assert step_metrics(planted / device, "loss") == pytest.approx(expected, rel=1e-3)


class SwellGradients(Callback):
    def after_backward(self, state, logger):
        if factor := {17: 10, 19: 1000}.get(int(state.timestamp.batch) + 1):
            torch._foreach_mul_([parameter.grad for parameter in state.model.parameters()], factor)


@pytest.mark.slow
def test_a_huge_gradient_alone_is_skipped_with_no_rollback_and_a_large_one_passes(tmp_path):
    config = tiny_config("llama", tmp_path, loss_spikes="rollback", max_duration="20ba")
    with pytest.warns(UserWarning, match="Step 19 is a spike: its gradient norm"):
        train_with(config, build_metrics_processor_fn=lambda _: SwellGradients())
    assert spikes(tmp_path / "run") == {19: "skip"}
    assert [record["step"] for record in curve(tmp_path / "run") if record.get("skipped")] == [19]


def losses_until_it_gives_up(config):
    with pytest.raises(TrainingError, match="3 rollbacks have not got past the spike of step 2"):
        train(config)
    return step_metrics(config["run_dir"], "loss")


@pytest.mark.slow
def test_a_run_that_blows_up_every_time_stops_and_a_streamed_one_is_rewound(tmp_path):
    dataset = {
        "local": str(saved_shards(tmp_path, 32)),
        "split": "train",
        "shuffle": True,
    }  # 2 steps an epoch
    settings = {"train_loader": {"name": "text", "dataset": dataset}, "max_duration": "20ba"}
    config = tiny_config("llama", tmp_path, loss_spikes="rollback", optimizer__lr=30, **settings)
    [losses] = run_ranks(losses_until_it_gives_up, 1, config)
    still = {**settings, "run_dir": str(tmp_path / "still"), "max_duration": "7ba", "optimizer__lr": 0}
    still["optimizer__weight_decay"] = 0
    run_ranks(exit_code, 1, tiny_config("llama", tmp_path, **still))
    assert losses[:7] == step_metrics(tmp_path / "still", "loss") and losses[7] > 100


@pytest.mark.slow
def test_a_lasting_rise_becomes_the_level_so_that_skipping_ends(tmp_path):
    with pytest.warns(UserWarning, match="has lasted until step 22"):
        train(tiny_config("llama", tmp_path, loss_spikes="skip", optimizer__lr=30, max_duration="23ba"))
    assert [*spikes(tmp_path / "run")] == [*range(2, 23)]
