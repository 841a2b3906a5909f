import pytest

from foundry_ext.config.hardware import recognise
from foundry_ext.config.layout import Layout
from foundry_ext.parallel.xla import sharding as xla_sharding


@pytest.mark.parametrize(
    ("shape", "split_dim", "expected"),
    [
        ((8, 8), None, ("shard", None)),
        ((7, 8), None, (None, "shard")),
        ((7, 7), None, (None, None)),
        ((8, 8), 0, ("tensor", "shard")),
        ((8, 8), 1, ("shard", "tensor")),
        ((7, 8), 0, (None, "shard")),
    ],
)
def test_only_dimensions_that_divide_are_split(shape, split_dim, expected):
    assert xla_sharding.parameter_spec(shape, split_dim, Layout(shard=4, tensor=2)) == expected


def test_lora_base_weights_follow_the_plan_and_adapters_do_not():
    plan = {"mlp.up": "colwise", "mlp.down": "rowwise"}
    names = [
        "mlp.up.base_layer.weight",
        "mlp.up.bias",
        "mlp.down.weight",
        "mlp.down.bias",
        "mlp.up.lora_A.default.weight",
    ]
    assert [xla_sharding.tensor_dim(name, plan) for name in names] == [0, 0, 1, None, None]


def test_pod_hosts_load_slices_unless_devices_share_rows():
    assert xla_sharding.hosts_feeding_slices(Layout(replicate=2, shard=8), hosts=4) == 4
    assert xla_sharding.hosts_feeding_slices(Layout(shard=8, tensor=2), hosts=4) == 1


@pytest.mark.parametrize(
    ("sizes", "count"), [((1, -1, 1), 4), ((1, -1, 2), 4), ((1, 2, 1), 2), ((2, 2, 2), 8), ((3, -1, 1), 3)]
)
def test_cpu_devices_fit_the_layout(sizes, count):
    assert xla_sharding.cpu_device_count(sizes) == count


@pytest.mark.parametrize(
    ("slice_name", "label"),
    [("v4-32", "TPU v4"), ("v5litepod-8", "TPU v5e"), ("v5p-128", "TPU v5p"), ("v6e-4", "TPU v6e")],
)
def test_a_tpus_name_finds_its_peak_rate(slice_name, label):
    assert recognise(xla_sharding.tpu_name(slice_name)).label == label
