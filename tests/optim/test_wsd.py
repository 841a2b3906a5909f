"""Warmup-stable-decay: its rates, and the runs that it lets one lengthen or branch."""

import shlex
import shutil
import warnings
from types import SimpleNamespace

import pytest
import torch
import yaml
from composer.core import Time, Timestamp
from safetensors.torch import load_file

from foundry_ext import train
from foundry_ext.config import load_config
from foundry_ext.errors import ConfigError
from foundry_ext.training.built_ins import build_scheduler
from tests.support.checkpoints import curve
from tests.support.configs import VALID, load, mistakes
from tests.support.docs import examples
from tests.support.runs import saved_corpus, step_metrics, tiny_config

STEPS = [0, 5, 10, 80, 85, 100]


def multipliers(duration, **options):
    scheduler = build_scheduler({"name": "wsd", "t_warmup": "10ba", **options})
    optimizer = SimpleNamespace(param_groups=[{"initial_lr": 0}])
    run = {"max_duration": Time.from_timestring(duration), "dataloader_len": 20, "optimizers": [optimizer]}
    return [scheduler(SimpleNamespace(timestamp=Timestamp(batch=n, token=7 * n), **run)) for n in STEPS]


@pytest.mark.parametrize(
    ("duration", "options", "expected"),
    [
        ("100ba", {}, [0, 0.5, 1, 1, 0.75, 0]),
        ("100ba", {"t_decay": "20ba", "decay": "sqrt"}, [0, 0.5, 1, 1, 0.5, 0]),
        ("100ba", {"t_warmup": "0ba", "alpha_f": 0.2}, [1, 1, 1, 1, 0.8, 0.2]),
        ("100ba", {"t_decay": "0ba"}, [0, 0.5, 1, 1, 1, 1]),
        ("100ba", {"t_decay": "1dur"}, [0, 0.5, 0.9, 0.2, 0.15, 0]),
        ("5ep", {"t_warmup": "0.1dur", "t_decay": "1ep"}, [0, 0.5, 1, 1, 0.75, 0]),
        ("700tok", {"t_decay": "140tok"}, [0, 0.5, 1, 1, 0.75, 0]),
    ],
)
def test_the_rates(duration, options, expected):
    assert multipliers(duration, **options) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["scheduler.t_decay=5000tok"], "scheduler.t_decay: expected a share of the run, such as 0.2dur, or"),
        (["scheduler.t_decay=1m", "max_duration=1h"], "such as 0.2dur."),
        (["scheduler.t_decay=100"], "100ba"),
        (["scheduler.decay=cosine"], "sqrt"),
    ],
)
def test_a_mistake_is_found_in_the_config(settings, message, tmp_path):
    assert load(tmp_path, VALID, "scheduler.name=wsd", "scheduler.t_decay=1ep")
    (line,) = mistakes(tmp_path, VALID, "scheduler.name=wsd", *settings)
    assert message in line


def test_a_last_rate_above_the_peak_is_refused():
    with pytest.raises(ConfigError, match="at most 1"):
        multipliers("100ba", alpha_f=2)


def config(folder, name, steps, **changes):
    scheduler = {"name": "wsd", "t_warmup": "2ba", "t_decay": "4ba"}
    settings = {"optimizer": {"name": "muon"}, "scheduler": scheduler, "save_interval": "2ba"}
    settings |= {"run_dir": str(folder / name), "max_duration": f"{steps}ba"}
    return tiny_config("llama", folder, **settings | changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wsd")
    for steps in (10, 14):
        train(config(folder, str(steps), steps))
    return folder


def train_without_a_jump(config):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The learning rate jumps")
        train(config)


def assert_same_model(run, other):
    torch.testing.assert_close(
        *(load_file(each / "hf/model.safetensors") for each in (run, other)), rtol=0, atol=0
    )


@pytest.mark.slow
def test_a_run_made_longer_in_its_stable_phase_is_the_long_run(folder, tmp_path):
    run = shutil.copytree(folder / "10", tmp_path / "run", symlinks=True)
    for later in ("ep0-ba8", "ep0-ba10"):  # as if it had been stopped after step 6
        shutil.rmtree(run / "checkpoints" / later)
    train_without_a_jump(config(folder, "", 14, run_dir=str(run)))
    assert curve(run) == curve(folder / "14")
    assert_same_model(run, folder / "14")


@pytest.mark.slow
def test_a_branch_is_the_short_run(folder):
    train_without_a_jump(config(folder, "branch", 10, load_path=str(folder / "14/checkpoints/ep0-ba6")))
    assert step_metrics(folder / "branch", "loss") == step_metrics(folder / "10", "loss")[6:]
    assert_same_model(folder / "branch", folder / "10")


@pytest.mark.slow
def test_lengthening_a_run_that_has_decayed_is_reported(folder):
    with pytest.warns(UserWarning, match="jumps from 25% to 100% of optimizer.lr after step 11"):
        train(config(folder, "late", 14, load_path=str(folder / "10")))


@pytest.mark.slow
@pytest.mark.parametrize("documents", [10, 200])  # an epoch that ends before the run's position, and after
def test_the_manuals_cool_down_on_other_data(documents, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder / "14", "runs/long", symlinks=True)
    saved_corpus(tmp_path / "best-text", documents)
    settings = config(folder, "", 14, train_loader__dataset__eval_fraction=0)
    del settings["run_dir"]
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(settings))
    (command,) = (text for text in examples("docs/optimizers.md", "bash") if "load_path" in text)
    smaller = {"laptop/checkpoints/ep1-ba100": "long/checkpoints/ep0-ba8", "=150ba": "=12ba", "=50ba": "=4ba"}
    for shown, small in smaller.items():
        command = command.replace(shown, small)
    train_without_a_jump(load_config("my.yaml", shlex.split(command.replace("\\\n", ""))[3:]))
    assert step_metrics("runs/cool", "step") == [9, 10, 11, 12]
    assert step_metrics("runs/cool", "lr") == pytest.approx([3e-3, 3e-3, 2.25e-3, 1.5e-3])
    assert step_metrics("runs/cool", "loss")[0] != step_metrics(folder / "14", "loss")[8]
