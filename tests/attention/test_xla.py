"""Attention on four XLA CPU devices, in a process of its own."""

import importlib.util
import os
import re

import pytest

from foundry_ext.attention.pallas import short_fits
from tests.support import attention_xla
from tests.support.processes import run_ranks

pytestmark = pytest.mark.slow
pytest.importorskip("torch_xla")


def on_xla(function, flags=""):
    flags = f"{os.environ['XLA_FLAGS']} {flags}"
    run_ranks(function, 1, env={"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "4", "XLA_FLAGS": flags})


def test_models_match_the_cpu_without_host_reads_or_recompiling():
    on_xla(attention_xla.check_models)


def test_chunks_match_the_definition_and_keep_rows_and_heads_on_their_devices(tmp_path):
    on_xla(attention_xla.check_chunks, f"--xla_dump_to={tmp_path}")
    programs = [path.read_text() for path in tmp_path.glob("*SyncTensorsGraph*after_optimizations.txt")]
    collectives = re.findall(r" (all-[a-z-]+|collective-permute)\(", "".join(programs))
    assert set(collectives) == {"all-reduce"}  # the bias's gradient, over the batch


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs the tpu-compile extra")
def test_the_tpus_kernels_match_the_definition():
    on_xla(attention_xla.check_pallas)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs the tpu-compile extra")
def test_a_kernel_that_fails_to_compile_gives_way_to_plain_xla():
    on_xla(attention_xla.check_fallback)


@pytest.mark.parametrize(
    ("keys", "width", "itemsize", "fits"),
    [
        (512, 64, 4, True),
        (2048, 64, 2, True),
        (2048, 64, 4, False),
        (2048, 256, 2, False),
        (512, 256, 2, True),
    ],
)
def test_the_short_kernel_is_chosen_by_its_bytes(keys, width, itemsize, fits):
    assert short_fits(keys, keys, width, itemsize, has_bias=True) == fits
