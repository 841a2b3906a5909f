"""Our wrappers and loader under Foundry's own `train`, which finds them through entry points."""

import pytest
from llmfoundry import registry
from llmfoundry.command_utils import train as stock_train
from omegaconf import OmegaConf

from foundry_ext import ComposerHFGemma, ComposerHFLlama, ComposerHFT5, train
from tests.support.processes import run_ranks
from tests.support.runs import FAMILIES, step_metrics, tiny_config
from tests.support.wrappers import build


def test_our_entry_points_replace_none_of_foundrys():
    ours = [registry.models.get(name) for name in ("ext_hf_t5", "hf_llama", "hf_gemma")]
    assert ours == [ComposerHFT5, ComposerHFLlama, ComposerHFGemma]
    for stock in (
        registry.models.get("hf_t5"),
        registry.models.get("hf_causal_lm"),
        registry.dataloaders.get("text"),
    ):
        assert stock.__module__.startswith("llmfoundry.")


def denoising_config(family, folder):
    config = tiny_config(family, folder, device_train_microbatch_size=2, precision="fp32", seed=17)
    config["model"]["name"] = "ext_hf_t5" if family == "t5" else f"hf_{family}"
    config["train_loader"] |= {
        "name": "text_denoising",
        "mixture_of_denoisers": {"decoder_only_format": family != "t5"},
    }
    return config


def losses_under_stock_foundry(folder):
    losses = {}
    for family in FAMILIES:
        config = denoising_config(family, folder)
        del config["run_dir"], config["device"]
        config |= {"loggers": {"inmemory": {}}, "python_log_level": "error", "log_to_console": False}
        logged = stock_train(OmegaConf.create(config)).logger.destinations[0].data
        losses[family] = [value for _, value in logged["loss/train/total"]]
    return losses


@pytest.mark.slow
def test_stock_foundry_gives_our_losses(tmp_path):
    (stock,) = run_ranks(losses_under_stock_foundry, 1, tmp_path)  # it starts a process group
    for family in FAMILIES:
        train({**denoising_config(family, tmp_path), "run_dir": str(tmp_path / family)})
        assert stock[family] == pytest.approx(step_metrics(tmp_path / family, "loss"), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "wrapper"), [("llama", ComposerHFLlama), ("gemma3", ComposerHFGemma)]
)
def test_under_our_launcher_hf_causal_lm_is_our_wrapper(architecture, wrapper, tmp_path):
    build(architecture).config.save_pretrained(tmp_path / "model")
    model = {
        "name": "hf_causal_lm",
        "pretrained_model_name_or_path": str(tmp_path / "model"),
        "pretrained": False,
    }
    assert type(train(tiny_config("llama", tmp_path, model=model, max_duration="1ba")).state.model) is wrapper
