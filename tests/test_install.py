import subprocess
import sys
import sysconfig

import pytest

from foundry_ext import install
from tests.support.docs import ROOT

LOCKED = (ROOT / "constraints.txt").read_text().splitlines()


@pytest.mark.parametrize(("device", "is_tpu"), [("0x0063", True), ("0x0076", True), ("0x0042", False)])
def test_a_tpu_is_told_from_googles_network_card(tmp_path, device, is_tpu):
    for slot, (vendor, number) in enumerate([("0x8086", "0x0063"), ("0x1ae0", device)]):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "vendor").write_text(f"{vendor}\n")
        (tmp_path / str(slot) / "device").write_text(f"{number}\n")
    assert install.has_tpu(tmp_path) == is_tpu


def test_the_default_install_is_the_lock_and_asks_for_no_libtpu():
    assert install.constraints(LOCKED, "2.9.0", {"torch": "2.7.0"}) == LOCKED
    assert not any("libtpu" in line for line in LOCKED)


def test_libtpu_is_asked_for_only_on_a_tpu_or_by_name():
    def asks(extras, on_tpu):
        return "torch_xla[tpu,pallas]" in install.xla_requirement(extras, on_tpu)

    assert asks(["xla"], True) and asks(["tpu"], False) and asks(["xla", "tpu-compile"], False)
    assert not asks(["xla", "peft"], False) and not asks(["peft"], True)


def test_another_torch_frees_only_what_is_built_for_it():
    lines = install.constraints(LOCKED, "2.14.1", {"torch": "2.9.0", "torchvision": "0.24.0"})
    freed = {line.partition("==")[0] for line in set(LOCKED) - set(lines) if not line.startswith("nvidia")}
    assert freed == {"torch", "torchao", "torchvision", "torch-xla", "triton", "jax", "jaxlib"}
    assert set(lines) - set(LOCKED) == {"torch==2.14.1", "torch_xla==2.14.*"}


def test_an_installed_torch_is_left_alone():
    lines = install.constraints([], None, {"torch": "2.8.0+cpu", "torch_xla": "2.8.1"})
    assert lines == ["torch==2.8.0+cpu", "torch_xla==2.8.1", "torch_xla==2.8.*"]


def test_libpython_is_linked_where_torch_xla_looks(tmp_path, monkeypatch):
    name = f"libpython{sysconfig.get_python_version()}.so.1.0"
    for folder in ("conda/lib", "site/torch_xla"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "conda/lib" / name).write_text("the library")
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "conda"))
    for _ in range(2):
        install.link_libpython(tmp_path / "site")
    assert (tmp_path / "site/torch_xla/lib" / name).read_text() == "the library"


def test_it_starts_in_a_checkout_with_nothing_installed():
    command = [sys.executable, "-S", "-m", "foundry_ext.install", "--help"]
    assert "--torch" in subprocess.check_output(command, cwd=ROOT, text=True)
