import importlib.util
import os
import shutil
import socket
import tempfile

import pytest

# Set before any library is imported, and inherited by every process that a test starts.
os.environ["PJRT_DEVICE"] = "CPU"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ.pop("FOUNDRY_EXT_CACHE", None)
CACHE = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="foundry-ext-tests-")


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and not importlib.util.find_spec("torch_xla"):
        pytest.skip("needs the xla extra")


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture
def restored_specs():
    """Undoes what a test registers or replaces."""
    from foundry_ext.training.specs import train_specs

    before = dict(train_specs())
    yield
    train_specs().clear()
    train_specs().update(before)


@pytest.fixture
def no_network(monkeypatch):
    """Fails the test afterwards, since libraries swallow the errors of requests that they can do without."""
    attempts, connect = [], socket.socket.connect

    def refuse(*arguments, **_):
        if getattr(arguments[0], "family", None) == socket.AF_UNIX:  # processes talking to each other
            return connect(*arguments)
        attempts.append(arguments)
        raise OSError("this test allows no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


@pytest.fixture
def datasets_online(monkeypatch, no_network):
    """`datasets` as a user has it: offline, it would make no request whatever we did."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr("datasets.load.get_session", lambda: pytest.fail("datasets made a request"))
