"""Names stay as they were typed, and names and times that can't work are refused before a run starts."""

import pytest
import yaml

from foundry_ext.cli import main
from foundry_ext.config.values import split_time
from tests.support.configs import VALID, load, mistakes
from tests.support.runs import tiny_config


@pytest.mark.parametrize("typed", ["1.10", "007", "1e3", "1_000", "0x1F", "12:30", "1.5"])
def test_a_name_that_looks_like_a_number_keeps_its_spelling(tmp_path, typed):
    written = load(tmp_path, f"{VALID}run_name: {typed}\nsave_folder: 2.50\n", "save_folder=2.5")
    overridden = load(tmp_path, VALID, f"run_name={typed}", f"tokenizer={{name: {typed}}}", "seed=1_0")
    assert (written.run_name, written.save_folder) == (typed, "2.5")
    assert (overridden.run_name, overridden.tokenizer.name, overridden.seed) == (typed, typed, 10)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("30min", 1800), ("30 minutes", 1800), ("1.5h", 5400), ("1h30m", 5400), ("2hours", 7200), ("90sec", 90)],
)
def test_times_by_the_clock(tmp_path, typed, seconds):
    assert split_time(load(tmp_path, VALID, f"save_interval={typed}").save_interval) == (seconds, "sec")


@pytest.mark.parametrize(
    "override",
    [
        "save_filename='{batch'",
        "save_filename='{batch:q}'",
        "save_latest_filename='last}'",
        "save_folder='{run_name.x}'",
        "load_path='{batch:05d}'",
        "save_interval=30ms",
        "max_seq_len=1",
    ],
)
def test_a_setting_that_cannot_work_is_named(tmp_path, override):
    [mistake] = mistakes(tmp_path, VALID, override)
    assert mistake.startswith(f"command line: {override.partition('=')[0]}: ")


@pytest.mark.parametrize("key", ["save_filename", "save_latest_filename", "save_folder"])
def test_an_unknown_placeholder_is_refused_unless_it_is_written_as_text(tmp_path, key):
    [mistake] = mistakes(tmp_path, VALID, f"{key}='{{run_name}}-{{step}}'")
    assert f"{key}: {{step}} is no placeholder. Use {{run_name}}" in mistake and "write {{step}}" in mistake
    assert getattr(load(tmp_path, VALID, f"{key}='{{{{step}}}}'", "load_path='{step}'"), key) == "{{step}}"


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("name", "warmup", "length"),
    [("cosine_with_warmup", "4ba", "1024tok"), ("linear_decay_with_warmup", "30min", "4ba")],
)
def test_a_schedule_in_other_units_than_the_run_is_refused(tmp_path, capsys, command, name, warmup, length):
    config = tiny_config("llama", tmp_path, max_duration=length, scheduler={"name": name, "t_warmup": warmup})
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    assert main([command, str(tmp_path / "run.yaml")]) == 1
    assert f"error: The scheduler's times don't suit max_duration: {length}" in capsys.readouterr().err
