"""float8 in torchao's emulation, which rounds as the hardware does and multiplies in float32."""

import pytest

from foundry_ext import train
from foundry_ext.config import parse_config
from foundry_ext.config.hardware import Devices
from foundry_ext.config.placement import place_run
from foundry_ext.errors import ConfigError
from tests.support.runs import step_metrics, tiny_config

pytest.importorskip("torchao")
pytestmark = pytest.mark.filterwarnings("ignore:amp_fp8 gains speed only")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_loss_curve_follows_bf16_and_a_resume_repeats_it(family, tmp_path):
    def curve(name, precision, *durations):
        for duration in durations:
            settings = {"precision": precision, "max_duration": duration, "optimizer__lr": 3e-3}
            train(tiny_config(family, tmp_path, run_dir=str(tmp_path / name), **settings))
        return step_metrics(tmp_path / name, "loss")

    bf16, float8 = curve("bf16", "amp_bf16", "16ba"), curve("fp8", "amp_fp8", "16ba")
    assert float8 != bf16 and float8 == pytest.approx(bf16, rel=0.02) and float8[-1] < 0.7 * float8[0]
    if family == "llama":
        assert curve("resumed", "amp_fp8", "2ba", "4ba") == float8[:4]


def test_it_is_refused_where_it_would_do_nothing(tmp_path):
    odd = {"hidden_size": 40, "head_dim": 8}
    with pytest.raises(ConfigError, match="multiples of 16"):
        train(tiny_config("llama", tmp_path, precision="amp_fp8", model__config_overrides=odd))
    split = parse_config(tiny_config("llama", tmp_path, precision="amp_fp8", parallelism__tensor=2))
    with pytest.raises(ConfigError, match=r"not available with parallelism\.tensor"):
        place_run(split, Devices("cuda", 2, True))
