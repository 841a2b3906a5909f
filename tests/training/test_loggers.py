"""TensorBoard's files, an MLflow store and an offline W&B run get what metrics.jsonl has."""

import json
import signal

import pytest
from composer.core import Callback

from foundry_ext import train
from tests.support.observing import train_with
from tests.support.runs import read_metrics, tiny_config

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_picture(monkeypatch):
    monkeypatch.setattr("foundry_ext.training.report.draw", lambda *arguments: None)


def config_with(folder, loggers, **changes):
    config = tiny_config(
        "llama",
        folder,
        run_name="mine",
        loggers=loggers,
        eval_interval="3ba",
        eval_subset_num_batches=1,
        model__config_overrides={"num_hidden_layers": 1},
        **changes,
    )
    return config | {"eval_loaders": [{**config["train_loader"], "label": label} for label in "ab"]}


def assert_logged(run, curve_of):
    """`curve_of` gives a name's steps and values."""
    curves = {}
    for line in read_metrics(run):
        step, prefix = line.pop("step"), line.pop("label") + "/" if "label" in line else ""
        if "lr" in line:
            line["tokens_per_second"] = line["tokens"] / line["step_seconds"]
        for name, value in line.items():
            curves.setdefault(prefix + name, []).append((step, pytest.approx(value)))
    assert {"loss", "lr", "eval/a/eval_accuracy", "eval/b/eval_cross_entropy"} <= curves.keys()
    assert {name: curve_of(name) for name in curves} == curves


class InStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def batch_end(self, state, logger):
        if state.timestamp.batch == self.step:
            self.action()


def test_tensorboard_shows_each_step_once_after_a_crash_and_a_resume(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    config = config_with(tmp_path, {"tensorboard": {}}, save_interval="2ba")
    with pytest.raises(ZeroDivisionError):
        train_with(config, build_metrics_processor_fn=lambda config: InStep(4, lambda: 1 / 0))
    trainer = train(config)

    events = EventAccumulator(str(tmp_path / "run/tensorboard/mine")).Reload()
    assert_logged(tmp_path / "run", lambda name: [(each.step, each.value) for each in events.Scalars(name)])
    assert not [tag for tag in events.Tags()["scalars"] if tag.startswith(("loss/", "metrics/"))]
    assert not (tmp_path / "tensorboard_logs").exists()
    trainer.eval()  # The Trainer is still of use.


def test_mlflow_has_every_figure_after_a_signal_and_the_settings_but_no_secret(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    loggers = {"mlflow": {"tracking_uri": uri, "experiment_name": "trial", "log_system_metrics": False}}
    config = config_with(tmp_path, loggers, model__use_auth_token="made-up-secret")
    stop = InStep(3, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train_with(config, build_metrics_processor_fn=lambda config: stop)

    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])

    def curve_of(name):
        return sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, name))

    assert_logged(tmp_path / "run", curve_of)
    assert run.info.status != "RUNNING"
    assert run.data.params["max_duration"] == "4ba"
    assert "made-up-secret" not in str(run.data.params)


def test_wandb_keeps_its_offline_run_in_the_run_folder(tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record
    from wandb.sdk.internal.datastore import DataStore

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "wandb-home"))
    train(config_with(tmp_path, {"wandb": {"project": "trial"}}))

    store, rows = DataStore(), []
    store.open_for_scan(str(next(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))))
    while data := store.scan_data():
        items = Record.FromString(data).history.item
        rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    assert_logged(tmp_path / "run", lambda name: [(row["_step"], row[name]) for row in rows if name in row])
