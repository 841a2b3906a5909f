"""What is decided from the machine: the chip, the compiler's flags, the wiring and a pod's hosts."""

import itertools
import os

import pytest

from foundry_ext.config import parse_config
from foundry_ext.config.hardware import HARDWARE, Devices
from foundry_ext.config.layout import Layout
from foundry_ext.config.placement import place_run
from foundry_ext.errors import ConfigError, DataError
from foundry_ext.parallel import xla
from foundry_ext.parallel.xla.sharding import loss_axes
from foundry_ext.parallel.xla.topology import device_order
from tests.support.processes import run_ranks
from tests.support.runs import tiny_config


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(pci_device, packages):
        (tmp_path / "0").mkdir()
        (tmp_path / "0/vendor").write_text("0x1ae0\n")
        (tmp_path / "0/device").write_text(f"{pci_device}\n")
        monkeypatch.setattr(xla, "PCI_DEVICES", tmp_path)
        monkeypatch.setattr("importlib.util.find_spec", lambda name: name if name in packages else None)
        monkeypatch.setattr(os, "environ", {})

    return build


def test_a_chip_without_libtpu_is_an_error_unless_the_cpu_is_asked_for(machine):
    machine("0x0063", ["torch_xla"])
    with pytest.raises(ConfigError, match="TPU v5e, but not libtpu"):
        xla.prepare_pjrt_device("auto")
    xla.prepare_pjrt_device("cpu")
    assert os.environ == {"PJRT_DEVICE": "CPU"}


@pytest.mark.parametrize(("pci_device", "chosen"), [("0x0042", "CPU"), ("0x006f", None), ("0x0076", None)])
def test_libtpu_counts_only_beside_a_chip(machine, pci_device, chosen):
    machine(pci_device, ["torch_xla", "libtpu"])  # the first is Google's network card
    xla.prepare_pjrt_device("auto")
    assert os.environ.get("PJRT_DEVICE") == chosen


def test_a_users_flags_win(monkeypatch):
    own = ["--xla_tpu_scoped_vmem_limit_kib=1024", "--noxla_enable_async_all_gather"]
    monkeypatch.setenv("LIBTPU_INIT_ARGS", " ".join(own))
    flags = xla.libtpu_init_args("v6e").split()
    assert [flag for flag in flags if "vmem" in flag or "enable_async_all_gather" in flag] == own
    assert "--xla_tpu_enable_async_collective_fusion=true" in flags


def arranged(extents, mesh_shape, slices=1):
    chips = [(index, place) for place in itertools.product(*map(range, extents)) for index in range(slices)]
    return [chips[position] for position in device_order(chips, mesh_shape)]


def hops(first, second):
    return sum(abs(a - b) for a, b in zip(first[1], second[1], strict=True))


@pytest.mark.parametrize(
    ("extents", "mesh_shape", "ring"), [((2, 4, 1), (1, 8, 1), 8), ((4, 4, 4), (2, 8, 4), 4)]
)
def test_the_busiest_axis_is_a_ring_of_neighbours(extents, mesh_shape, ring):
    chips = arranged(extents, mesh_shape)
    assert len(set(chips)) == len(chips)
    for start in range(0, len(chips), ring):
        group = chips[start : start + ring]
        assert {hops(chip, group[index - 1]) for index, chip in enumerate(group)} == {1}


def test_slices_replicate_unless_told_otherwise(tmp_path):
    def layout(**parallelism):
        config = parse_config(tiny_config("llama", tmp_path, parallelism=parallelism))
        return place_run(config, Devices("xla", 8, has_bf16=True, slices=2)).layout

    assert layout() == Layout(replicate=2, shard=4)
    assert layout(replicate=1) == layout(shard=8) == Layout(shard=8)
    assert [index for index, _ in arranged((2, 2, 1), (2, 4, 1), slices=2)] == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("name", "chips", "hosts"),
    [("v5e", 8, 1), ("v5e", 16, 4), ("v6e", 4, 1), ("v6e", 256, 64), ("v4", 8, 2), ("h100", 16, 2)],
)
def test_a_pods_hosts_have_four_chips(name, chips, hosts):
    assert HARDWARE[name].hosts(chips) == hosts


def test_the_loss_sends_the_smaller_of_the_head_and_the_hidden_states():
    assert loss_axes(8, 2048, 256_000, Layout(shard=8))["v"] == ("tensor", "shard")
    assert loss_axes(256, 2048, 256_000, Layout(shard=256))["b"] == ("replicate", "shard")


@pytest.mark.xla
def test_a_pods_ranks_come_from_the_tpus_environment():
    from foundry_ext.parallel.xla.hosts import pod_environment

    def launch(**tpu_env):
        made = pod_environment({"WORKER_ID": "1", **tpu_env}, ["first", "second"])
        return made["RANK"], made["WORLD_SIZE"], made["MASTER_ADDR"]

    assert launch() == ("1", "2", "first")
    assert launch(
        MEGASCALE_NUM_SLICES="3", MEGASCALE_SLICE_ID="2", MEGASCALE_COORDINATOR_ADDRESS="lead:8080"
    ) == ("5", "6", "lead")


def refusals():
    import torch.distributed

    from foundry_ext.parallel.xla.hosts import check_host_batches

    torch.distributed.init_process_group("gloo")
    check_host_batches([(8, 32), ()], local_devices=4)
    with pytest.raises(DataError, match="different shapes"):
        check_host_batches([(8, 30 + torch.distributed.get_rank())], local_devices=4)
    with pytest.raises(DataError, match="6 rows"):
        check_host_batches([(6, 32)], local_devices=4)


@pytest.mark.slow
@pytest.mark.xla
def test_every_host_refuses_batches_that_would_differ_or_not_split():
    run_ranks(refusals, 2)
