import errno
import fcntl
import json
import os
import signal
import time

import pytest

from foundry_ext.checkpoint.storage.lock import lock_folder
from foundry_ext.errors import CheckpointError


def test_this_lock_and_that_of_release_0_1_0_exclude_each_other(tmp_path):
    with open(tmp_path / ".lock", "w+") as released:
        fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
        print(json.dumps({"pid": 7, "host": "elsewhere", "token": "x" * 200}), file=released, flush=True)
        with pytest.raises(CheckpointError, match=r"Another run is using .*\(process 7 on elsewhere\)"):
            lock_folder(tmp_path, "ours")
    lock = lock_folder(tmp_path, "ours")
    with open(tmp_path / ".lock") as released:
        with pytest.raises(BlockingIOError):
            fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert json.load(released)["pid"] == os.getpid()
        lock.release()
        fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_forked_worker_that_outlives_the_run_does_not_keep_its_lock(tmp_path):
    reading, writing = os.pipe()
    if (run := os.fork()) == 0:
        try:
            lock = lock_folder(tmp_path, "first")  # noqa: F841  # held until the process ends
            if os.fork() == 0:
                os.write(writing, str(os.getpid()).encode())
                time.sleep(60)
        finally:
            os._exit(0)
    os.close(writing)
    worker = int(os.read(reading, 20))
    try:
        os.waitpid(run, 0)
        lock_folder(tmp_path, "second").release()
    finally:
        os.close(reading)
        os.kill(worker, signal.SIGKILL)
    assert json.loads((tmp_path / ".lock").read_text())["token"] == "second"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.warns(UserWarning, match="can't be locked"):
        lock_folder(tmp_path / "new", "ours").release()
    assert json.loads((tmp_path / "new/.lock").read_text())["token"] == "ours"


def test_a_folder_that_cannot_be_made_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"Can't write to .*choose another run_dir"):
        lock_folder(tmp_path / "file/run", "ours")
