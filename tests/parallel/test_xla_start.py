"""What happens as XLA starts: its compilation cache, and the check of a pod's launch."""

import pytest

from foundry_ext import train
from foundry_ext.errors import ConfigError
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config

pytestmark = pytest.mark.slow


def cache_use(folder, pretend_tpu):
    from torch_xla.debug import metrics

    from foundry_ext.config import parse_config
    from foundry_ext.parallel import xla

    config = tiny_config("llama", folder, device="xla", max_duration="2ba")
    config["model"]["config_overrides"] = {"num_hidden_layers": 1}
    if pretend_tpu:  # only while the cache's place is chosen; the devices stay CPUs
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(xla, "has_tpu", lambda: True)
            xla._start_spmd(parse_config(config))
    train(config)
    return [metrics.counter_value(f"PersistentCache{kind}") or 0 for kind in ("Hit", "Miss")]


def test_a_second_process_compiles_nothing_and_gets_the_same_losses(tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path), "CPU_NUM_DEVICES": "2"}
    ((hits, misses),) = run_ranks(cache_use, 1, tmp_path / "first", True, env=env)
    assert hits == 0 < misses
    env["XLA_PERSISTENT_CACHE_PATH"] = str(tmp_path / "foundry_ext/xla/host-0")
    assert run_ranks(cache_use, 1, tmp_path / "second", False, env=env) == [[misses, 0]]
    assert step_metrics(tmp_path / "first/run", "loss") == step_metrics(tmp_path / "second/run", "loss")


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
