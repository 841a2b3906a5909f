"""What happens as XLA starts: its compilation cache, and the check of a pod's launch."""

import pytest
import torch

from foundry_ext import train
from foundry_ext.errors import ConfigError
from tests.support.processes import run_ranks
from tests.support.runs import tiny_config

pytest.importorskip("torch_xla")
pytestmark = pytest.mark.slow


def cached_programs(folder, pretend_tpu):
    from foundry_ext.config import parse_config
    from foundry_ext.parallel.xla import runtime as xla

    config = parse_config(tiny_config("llama", folder, device="xla"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xla, "has_tpu", lambda: pretend_tpu)  # the devices stay CPUs
        xla.start_spmd(config.parallelism)
    assert xla._run([torch.ones(3, device="xla").sum()]).tolist() == [3]
    return [
        path.parent.relative_to(folder).as_posix() for path in folder.glob("**/xla/**/*") if path.is_file()
    ]


def test_a_tpus_programs_are_kept_in_the_users_cache(tmp_path):
    (kept,) = run_ranks(cached_programs, 1, tmp_path, True, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert set(kept) == {"foundry_ext/xla/host-0"}


def test_cpu_devices_use_no_cache_even_when_one_is_named(tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path), "XLA_PERSISTENT_CACHE_PATH": str(tmp_path / "xla")}
    assert run_ranks(cached_programs, 1, tmp_path, False, env=env) == [[]]


def refusal(folder):
    with pytest.raises(ConfigError) as caught:
        train(tiny_config("llama", folder, device="xla"))
    return str(caught.value)


@pytest.mark.parametrize(
    ("processes_on_host", "remedy"),
    [("2", "Start it with `composer -n 1`"), ("1", "XLA sees 1 host(s) and the launcher 2")],
)
def test_a_launch_that_does_not_match_the_hosts_is_refused(processes_on_host, remedy, tmp_path):
    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": processes_on_host}
    assert remedy in run_ranks(refusal, 1, tmp_path, env=env)[0]
