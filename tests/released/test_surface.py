"""The names, signatures, entry points and commands of 0.1.0. More may be added; none may go."""

import importlib.metadata
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import pytest
import yaml

import foundry_ext

from .cases import ENTRY_POINTS, LOADERS
from .harness import command, parameters, recorded

SURFACE = recorded("surface")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def test_every_name_is_still_exported():
    for name in SURFACE["names"]:
        assert name in foundry_ext.__all__ and callable(getattr(foundry_ext, name))


@pytest.mark.parametrize("path", SURFACE["signatures"])
def test_every_old_call_still_binds(path):
    old, new = SURFACE["signatures"][path], parameters(pkgutil.resolve_name(path))
    by_name = {name: (kind, default) for name, kind, default in new}
    in_order = [name for name, kind, _ in old if kind in POSITIONAL]
    assert [name for name, kind, _ in new if kind in POSITIONAL][: len(in_order)] == in_order
    for name, kind, default in old:
        if kind.startswith("VAR_"):
            assert kind in [each[1] for each in new]
            continue
        assert by_name[name][0] in (kind, "POSITIONAL_OR_KEYWORD"), name
        if default == "...":
            assert by_name[name][1] is not None, name
        elif default is not None:
            assert by_name[name][1] == default, name
    required = {name for name, kind, default in new if default is None and not kind.startswith("VAR_")}
    assert required <= {name for name, _, _ in old}


@pytest.mark.parametrize("group", ENTRY_POINTS)
def test_entry_points_and_their_old_paths_load(group):
    # An editable install keeps the old paths until it is installed again.
    installed = importlib.metadata.entry_points(group=group)
    for name, path in ENTRY_POINTS[group].items():
        assert installed[name].load() is pkgutil.resolve_name(path)


@pytest.mark.parametrize("name", SURFACE["flavors"])
def test_every_family_keeps_its_flavors(name):
    spec = foundry_ext.get_train_spec(name)
    assert set(SURFACE["flavors"][name]) <= set(spec.config)
    assert issubclass(spec.cls, foundry_ext.HuggingFaceModelWithZLoss)
    assert isinstance(spec.cls, foundry_ext.ModelProtocol)


@pytest.mark.parametrize("name", SURFACE["flags"])
def test_every_command_keeps_its_flags(name, capsys):
    assert command(name, "--help") == 0
    assert set(SURFACE["flags"][name]) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_the_package_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["foundry_ext", "--version"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("foundry_ext", run_name="__main__")
    assert stop.value.code == 0 and foundry_ext.__version__ in capsys.readouterr().out


def test_check_takes_overrides_after_its_flags(folder):
    Path("run.yaml").write_text(yaml.safe_dump(LOADERS["text"]))
    words = ["check", "run.yaml", "--devices", "2", "--hardware", "h100"]
    assert command(*words, "optimizer.lr=1e-3") == 0
    assert command(*words, "optimizer.lr=-1") == 1


def test_list_prints_a_recipe(capsys):
    assert command("list", "ul2") == 0
    assert yaml.safe_load(capsys.readouterr().out)["train_loader"]["name"] == "text_denoising"


def test_to_fsdp2_writes_what_the_function_returns(folder):
    old = {"distributed_type": "FSDP", "fsdp_config": {"fsdp_sharding_strategy": "FULL_SHARD"}}
    Path("old.yaml").write_text(yaml.safe_dump(old))
    Path("new.yaml").touch()
    assert command("to-fsdp2", "--config_file", "old.yaml", "--output_file", "new.yaml", "--overwrite") == 0
    new = yaml.safe_load(Path("new.yaml").read_text())
    assert new == foundry_ext.convert_config_to_fsdp2(old)
    assert new["fsdp_config"] == {"fsdp_version": 2, "fsdp_reshard_after_forward": True}
