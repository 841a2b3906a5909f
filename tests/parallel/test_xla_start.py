"""What happens as XLA starts: its compilation cache, precision and mesh, and the check of a launch."""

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
        patch.setattr(xla.xr, "process_index", lambda: 3)
        xla.start_spmd(config.parallelism)
    assert xla._run([torch.ones(3, device="xla").sum()]).tolist() == [3]
    return [
        path.parent.relative_to(folder).as_posix() for path in folder.glob("**/xla/**/*") if path.is_file()
    ]


def test_a_tpus_programs_are_kept_in_the_users_cache(tmp_path):
    (kept,) = run_ranks(cached_programs, 1, tmp_path, True, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert set(kept) == {"foundry_ext/xla/host-3"}


def test_cpu_devices_use_no_cache_even_when_one_is_named(tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path), "XLA_PERSISTENT_CACHE_PATH": str(tmp_path / "xla")}
    assert run_ranks(cached_programs, 1, tmp_path, False, env=env) == [[]]


def on_a_wired_mesh(folder):
    """A runtime that takes four CPU devices for 2 × 2 chips, and then for one of a pod's two hosts."""
    import torch_xla

    from foundry_ext.config import parse_config
    from foundry_ext.config.placement import place_run
    from foundry_ext.parallel.start import find_devices
    from foundry_ext.parallel.xla import runtime as xla

    devices = find_devices(parse_config(tiny_config("llama", folder, device="xla")))
    xla.has_tpu, xla._chips = lambda: True, lambda: [(0, (x, y, 0)) for x in (0, 1) for y in (0, 1)]
    highest = {}
    for precision in ("fp32", "amp_bf16"):
        config = parse_config(tiny_config("llama", folder, device="xla", precision=precision))
        runtime = xla.XlaRuntime(config, place_run(config, devices))
        left = torch.ones(3, 3, device=runtime.device)
        products = [left @ left, torch.einsum("ab,cb->ac", left, left)]
        highest[precision] = torch_xla._XLAC._get_xla_tensors_hlo(products).count("{highest,highest}")

    batch = {"weights": torch.arange(8), "input_ids": torch.arange(16).view(8, 2)}
    read = []
    for runtime.data_size in (1, 2):
        placed = runtime.composer_device.batch_to_device(batch)
        read.append(runtime.read_rows(placed["input_ids"] * placed["weights"][:, None]))
    return highest, runtime.mesh.device_ids.tolist(), read


@pytest.fixture(scope="module")
def wired(tmp_path_factory):
    return run_ranks(on_a_wired_mesh, 1, tmp_path_factory.mktemp("wired"))[0]


def test_only_fp32_asks_a_tpu_for_the_highest_precision(wired):
    assert wired[0] == {"fp32": 2, "amp_bf16": 0}


def test_a_host_reads_its_rows_back_in_the_order_that_it_loaded_them(wired):
    _, order, (alone, in_a_pod) = wired
    assert order != sorted(order)
    expected = torch.arange(16).view(8, 2) * torch.arange(8)[:, None]
    assert alone.tolist() == in_a_pod.tolist() == expected.tolist()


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
