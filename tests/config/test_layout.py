import itertools
import re
from types import SimpleNamespace

import pytest

from foundry_ext.config.layout import Layout, SplitLimits, check_layout, resolve_layout
from foundry_ext.errors import ConfigError


def asked(**sizes):
    return SimpleNamespace(**{"replicate": 1, "shard": -1, "context": 1, "tensor": 1, "pipeline": 1, **sizes})


def check(layout, **changes):
    run = {
        "head_counts": {"num_attention_heads": 12, "num_key_value_heads": 6},
        "block_count": 4,
        "global_batch_size": 16,
        "microbatch_size": None,
    }
    run |= changes
    limits = SplitLimits("model", True, True, run["head_counts"], run["block_count"])
    check_layout(layout, limits, run["global_batch_size"], run["microbatch_size"])


@pytest.mark.parametrize(
    ("sizes", "devices", "expected"),
    [
        ({}, 1, Layout()),
        ({}, 8, Layout(shard=8)),
        ({"tensor": 2, "pipeline": 2}, 12, Layout(shard=3, tensor=2, pipeline=2)),
        ({"context": 4, "tensor": 2}, 16, Layout(shard=2, context=4, tensor=2)),
        ({"replicate": -1, "shard": 2}, 8, Layout(replicate=4, shard=2)),
        ({"replicate": 2, "shard": 1}, 2, Layout(replicate=2)),
    ],
)
def test_the_open_axis_takes_the_remaining_devices(sizes, devices, expected):
    layout = resolve_layout(asked(**sizes), devices)
    assert layout == expected
    assert layout.devices == devices


@pytest.mark.parametrize(
    ("sizes", "devices", "message"),
    [
        ({"tensor": 2}, 1, r"\(tensor 2\) needs 2 devices, but the run has 1.*composer -n 2"),
        ({"shard": 4, "tensor": 2}, 4, "needs 8 devices.*product is 4"),
        ({"tensor": 4}, 6, "product is 1, 2, 3 or 6"),
        ({"shard": 2}, 4, "product is 4, or set parallelism.shard to -1"),
        ({"replicate": -1}, 4, "replicate and shard are"),
    ],
)
def test_sizes_that_do_not_fit_the_devices_are_refused(sizes, devices, message):
    with pytest.raises(ConfigError, match=message):
        resolve_layout(asked(**sizes), devices)


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        (Layout(tensor=4), {}, r"model's num_key_value_heads \(6\). Use 1, 2, 3 or 6"),
        (Layout(pipeline=8), {}, "4 blocks.*at most 4"),
        (Layout(replicate=2, shard=3), {}, "between 6 .* Use 12 or 18"),
        (Layout(shard=32), {}, r"Use 32\."),
        (Layout(shard=8, pipeline=4), {}, "global_train_batch_size of at least 32"),
        (Layout(shard=2, pipeline=4), {"microbatch_size": 4}, "into 2. Use at most 2"),
    ],
)
def test_a_layout_that_does_not_fit_the_run_is_refused(layout, changes, message):
    with pytest.raises(ConfigError, match=message):
        check(layout, **changes)


def test_a_suggested_microbatch_size_is_accepted():
    refused = 0
    for stages, rows, size in itertools.product((2, 3, 4), range(4, 20), (2, 5, 9)):
        try:
            check(Layout(pipeline=stages), global_batch_size=rows, microbatch_size=size)
        except ConfigError as error:
            refused += 1
            suggested = int(re.search(r"at most (\d+)", str(error))[1])
            check(Layout(pipeline=stages), global_batch_size=rows, microbatch_size=suggested)
    assert refused > 10
