"""The launcher, with ranks that are a few lines of Python."""

import sys

import pytest

from foundry_ext.commands import launch
from foundry_ext.errors import ConfigError

RANK = """
import os, pathlib, signal, sys, time
folder, fault, rank = pathlib.Path(sys.argv[1]), sys.argv[2], os.environ["RANK"]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
(folder / rank).write_text(" ".join(os.environ[name] for name in ("LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT")))
while len(list(folder.iterdir())) < 2:
    time.sleep(0.01)
if fault == "crash":
    sys.exit("the fault of rank 1") if rank == "1" else time.sleep(600)
if fault == "signal":
    if rank == "0":
        os.kill(os.getppid(), signal.SIGUSR1)
    signal.sigwait([signal.SIGUSR1])
    time.sleep(1)  # a save that is longer than a failure's grace
    (folder / f"saved-{rank}").touch()
    while len(list(folder.iterdir())) < 4:
        time.sleep(0.01)
    sys.exit(128 + signal.SIGUSR1)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "_SECONDS_AFTER_A_FAILURE", 0.2)
    for name in ("LOCAL_RANK", "WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    return lambda fault: launch.launch([sys.executable, "-S", "-c", RANK, str(tmp_path), fault], 2)


def test_a_signal_reaches_every_rank_and_their_save_has_no_deadline(run, tmp_path, capfd):
    assert run("signal") == 128 + launch.signal.SIGUSR1
    assert len(list(tmp_path.glob("saved-*"))) == 2 and not capfd.readouterr().err


def test_a_failure_is_shown_and_ends_a_rank_that_hangs(run, capfd):
    assert run("crash") == 1
    assert capfd.readouterr().err == "Rank 1 ended with exit code 1.\nthe fault of rank 1\n"


def test_one_machine_of_several(run, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "6")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(ConfigError, match="Set NODE_RANK, MASTER_PORT"):
        run("none")
    monkeypatch.setenv("NODE_RANK", "2")
    monkeypatch.setenv("MASTER_PORT", "1234")
    assert run("none") == 0
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"4": "0 6 1234", "5": "1 6 1234"}
