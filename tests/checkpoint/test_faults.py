"""Real processes meet signals, full disks, damaged files and NaNs."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from foundry_ext import train
from foundry_ext.checkpoint.preemption import StopRequest
from foundry_ext.checkpoint.storage.lock import lock_folder
from foundry_ext.cli import main
from foundry_ext.errors import CheckpointError, ConfigError, TrainingError
from tests.support.checkpoints import contents, curve, exit_code, names_in, saved_tensors
from tests.support.faults import CODE_PATHS
from tests.support.processes import rank_environments, run_ranks, start_process
from tests.support.runs import step_metrics, tiny_config

pytestmark = pytest.mark.slow


def config(tmp_path, callbacks=None, **changes):
    return tiny_config("llama", tmp_path, code_paths=CODE_PATHS, callbacks=callbacks, **changes)


def command_line(file, output):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    with open(output, "w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    sys.exit(main(["train", file]))


def start(tmp_path, settings, ranks=1):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    return [
        start_process(command_line, str(tmp_path / "run.yaml"), str(tmp_path / f"{rank}.log"), env=env)
        for rank, env in enumerate(rank_environments(ranks))
    ]


def finish(tmp_path, processes):
    """Each rank's exit code, and what the first printed."""
    for process in processes:
        process.join(300)
        process.kill()
    return [process.exitcode for process in processes], (tmp_path / "0.log").read_text()


def wait_for(path, is_alive):
    while not (path.exists() and path.read_text()):
        assert is_alive()
        time.sleep(0.05)
    return int(path.read_text())


def test_sigterm_to_composers_launcher_saves_every_rank(tmp_path):
    settings = config(tmp_path, {"announce": {"path": str(tmp_path / "pid")}}, max_duration="9999ba")
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    script = Path(__file__).parents[2] / "scripts/train.py"
    command = [sys.executable, "-m", "composer.cli.launcher", "-n", "2", script, tmp_path / "run.yaml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            wait_for(tmp_path / "pid", lambda: launcher.poll() is None)
        finally:
            launcher.terminate()
        _, output = launcher.communicate(timeout=120)
    step = step_metrics(tmp_path / "run", "step")[-1]
    assert launcher.returncode == 143
    assert f"SIGTERM: stopped after step {step}. It is saved as" in output
    assert (tmp_path / "run/checkpoints/latest").resolve().name.endswith(f"-ba{step}")
    assert saved_tensors(tmp_path / "run")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_signal_to_the_whole_job_spares_the_workers_until_the_save(tmp_path, name):
    callbacks = {"send_signal": {"steps": [2], "name": name, "group": True}}
    codes, output = finish(
        tmp_path, start(tmp_path, config(tmp_path, callbacks, train_loader__num_workers=2))
    )
    assert codes == [128 + signal.Signals[name]]
    assert f"{name}: stopped after step 2" in output and "Traceback" not in output
    assert names_in(tmp_path / "run/checkpoints") == ["ep0-ba2", "latest"]
    assert not (tmp_path / "run/hf").exists()


def under_nohup(settings):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return exit_code(settings)


def test_under_nohup_a_hang_up_stops_nothing(tmp_path):
    settings = config(tmp_path, {"send_signal": {"steps": [2], "name": "SIGHUP"}})
    assert run_ranks(under_nohup, 1, settings) == [0]


def with_failing_console(file, kind):
    if kind == "full":
        target = os.open("/dev/full", os.O_WRONLY)
    else:
        reading, target = os.pipe()
        os.close(reading)
    os.dup2(target, 1)
    os.dup2(target, 2)
    with open(1, "w", closefd=False) as sys.stdout, open(2, "w", closefd=False) as sys.stderr:
        try:
            code = main(["train", file])
        except SystemExit as stop:
            code = stop.code
    os._exit(code)  # Reached only if closing, which flushes as an interpreter's exit does, has not raised.


@pytest.mark.parametrize(("kind", "stops", "code", "saved"), [("full", [], 0, 4), ("closed", [2], 130, 2)])
def test_a_console_that_fails_ends_nothing(tmp_path, kind, stops, code, saved):
    settings = config(
        tmp_path, {"send_signal": {"steps": stops, "name": "SIGINT"}}, console_log_interval="1ba"
    )
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    process = start_process(with_failing_console, str(tmp_path / "run.yaml"), kind)
    process.join(300)
    assert process.exitcode == code
    assert names_in(tmp_path / "run/checkpoints") == [f"ep0-ba{saved}", "latest"]


def test_saves_by_the_clock_come_when_it_has_run_out(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 700.0 * len(list(lines())))  # as if each step took 700 s

    def lines():
        return curve(tmp_path / "run") if (tmp_path / "run/metrics.jsonl").exists() else []

    monkeypatch.setattr("foundry_ext.checkpoint.checkpointer.time", clock)
    train(config(tmp_path, save_interval="30min", max_duration="7ba"))
    assert names_in(tmp_path / "run/checkpoints") == ["ep0-ba3", "ep0-ba6", "ep0-ba7", "latest"]


def test_a_signal_during_an_evaluation_saves_before_it_ends(tmp_path):
    evaluation = {"eval_interval": "2ba", "train_loader__dataset__eval_fraction": 0.1}
    callbacks = {"signal_in_evaluation": {"path": str(tmp_path / "seen")}}
    assert exit_code(config(tmp_path, callbacks, **evaluation)) == 143
    assert (tmp_path / "seen").read_text() == "ep0-ba2"
    assert [record["step"] for record in curve(tmp_path / "run")] == [1, 2, 2]


def test_ranks_that_share_no_save_folder_are_refused(tmp_path):
    settings = config(tmp_path, run_dir="run")
    for message in run_ranks(refusal_in_own_folder, 2, settings, tmp_path):
        assert "Rank 1 doesn't share the folder run/checkpoints" in message


def refusal_in_own_folder(settings, tmp_path):
    (machine := tmp_path / os.environ["RANK"]).mkdir()
    os.chdir(machine)
    with pytest.raises(ConfigError) as refusal:
        train(settings)
    return str(refusal.value)


def test_the_launchers_echo_of_ctrl_c_is_ignored_but_a_second_press_is_not():
    request, before = StopRequest(), signal.getsignal(signal.SIGINT)
    request.listen()
    try:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)
        assert request.number == signal.SIGINT
        request._since -= 10
        with pytest.raises(SystemExit):
            signal.raise_signal(signal.SIGINT)
    finally:
        request.stop_listening()
    assert signal.getsignal(signal.SIGINT) is before


def test_a_second_process_is_refused_until_the_first_is_killed(tmp_path):
    callbacks = {"announce": {"path": str(tmp_path / "pid")}}
    [first] = start(tmp_path, config(tmp_path, callbacks, max_duration="9999ba", train_loader__num_workers=1))
    try:
        pid = wait_for(tmp_path / "pid", first.is_alive)
        same_saves = {"run_dir": str(tmp_path / "other"), "save_folder": str(tmp_path / "run/checkpoints")}
        for changes in ({}, same_saves):
            with pytest.raises(CheckpointError, match=f"Another run is using .*process {pid} "):
                train(config(tmp_path, **changes))
        first.kill()
        first.join()
        lock_folder(tmp_path / "run", "token").release()  # although its data worker lives on for a moment
    finally:
        os.killpg(first.pid, signal.SIGKILL)


def test_a_full_disk_on_one_rank_stops_all_and_harms_nothing(tmp_path):
    saving = {"save_interval": "1ba", "save_num_checkpoints_to_keep": 1, "max_duration": "50ba"}
    settings = config(tmp_path, {"fill_disk": {"step": 2, "rank": 1}}, **saving)
    codes, output = finish(tmp_path, start(tmp_path, settings, ranks=2))
    assert 0 not in codes and "Traceback" not in output
    assert f"Could not save step 2 in {tmp_path}/run/checkpoints: File too large" in output
    assert names_in(tmp_path / "run/checkpoints") == ["ep0-ba1", "latest"]
    assert train(config(tmp_path, max_duration="2ba")).state.load_path.endswith("ep0-ba1")


def test_a_damaged_checkpoint_costs_only_the_steps_since_the_one_before(tmp_path):
    settings = config(tmp_path, save_interval="2ba", save_num_checkpoints_to_keep=2)
    train(settings)
    expected_curve, expected_tensors = curve(tmp_path / "run"), saved_tensors(tmp_path / "run")
    os.truncate(tmp_path / "run/checkpoints/ep0-ba4/__0_0.distcp", 1000)
    with pytest.warns(UserWarning, match=r"ep0-ba4/__0_0\.distcp has 1000 bytes.*Using .*ep0-ba2"):
        train(settings)
    assert curve(tmp_path / "run") == expected_curve
    assert names_in(tmp_path / "run/checkpoints") == ["ep0-ba2", "ep0-ba4", "latest"]
    torch.testing.assert_close(saved_tensors(tmp_path / "run/checkpoints/ep0-ba4"), expected_tensors)


@pytest.mark.parametrize(
    ("what", "ranks", "device"),
    [("loss", 1, "cpu"), ("gradient", 2, "cpu"), pytest.param("gradient", 1, "xla", marks=pytest.mark.xla)],
)
def test_a_nan_stops_the_run_and_reaches_no_checkpoint(tmp_path, what, ranks, device):
    callbacks = {"poison": {"steps": [3], "what": what, "rank": ranks - 1}}
    settings = config(tmp_path, callbacks, save_interval="1ba", save_num_checkpoints_to_keep=1, device=device)
    codes, output = finish(tmp_path, start(tmp_path, settings, ranks))
    assert 0 not in codes and "Step 3 is not finite" in output and "Traceback" not in output
    assert names_in(tmp_path / "run/checkpoints") == ["ep0-ba2", "latest"]
    assert all(tensor.isfinite().all() for tensor in saved_tensors(tmp_path / "run").values())


@pytest.mark.filterwarnings("ignore:Step . is not finite")
def test_skipped_steps_change_nothing_and_are_counted_across_a_resume(tmp_path):
    callbacks = {"poison": {"steps": [2, 4], "what": "gradient"}, "send_signal": {"steps": [2]}}
    settings = config(tmp_path, callbacks, save_interval="1ba", max_skipped_steps=1)
    assert exit_code(settings) == 143
    before, after = (saved_tensors(tmp_path / f"run/checkpoints/ep0-ba{step}") for step in (1, 2))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    with pytest.raises(TrainingError, match="Step 4 is not finite"):
        train(settings)


def test_no_token_reaches_the_run_folder_or_the_output(tmp_path):
    secrets = {
        "model__use_auth_token": "hunter2-for-the-model",
        "tokenizer__kwargs__token": "hunter2-for-text",
    }
    settings = config(tmp_path, **secrets, max_duration="1ba", python_log_level="debug")
    codes, output = finish(tmp_path, start(tmp_path, settings))
    assert codes == [0] and "hunter2" not in output
    files = contents(tmp_path / "run")
    assert Path("checkpoints/ep0-ba1/manifest.json") in files
    assert [path for path, content in files.items() if b"hunter2" in content] == []
