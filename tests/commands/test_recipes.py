"""Each recipe passes `check` at its full size, and takes a step when it is scaled down."""

import math

import pytest

from foundry_ext import train
from foundry_ext.commands.check.command import check
from foundry_ext.commands.listing import shipped_yamls
from foundry_ext.config import load_config
from tests.support.runs import saved_corpus, saved_tokenizer, step_metrics
from tests.support.stand_ins import TINY_SIZES, saved_model, saved_pairs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*The plan goes on without it")]

RECIPES = {name.removeprefix("recipes/"): file for name, file in shipped_yamls().items() if "/" in name}
# The hub is out of reach in tests, so these get a stand-in of the same architecture.
PRETRAINED = {"smollm2_continued": "llama", "t5_lora": "t5"}
PRETRAINED |= dict.fromkeys(("t5gemma2_270m", "laptop_t5gemma"), "gemma3_text")


def local_model(name, folder):
    return [f"variables.model={saved_model(folder, PRETRAINED[name])}"] if name in PRETRAINED else []


@pytest.mark.parametrize("name", RECIPES)
def test_it_fits_the_hardware_that_it_names(name, tmp_path):
    offline = local_model(name, tmp_path) or ["tokenizer.name=./not-downloaded"]
    if name.startswith("laptop") and name not in PRETRAINED:  # Their vocabulary is the tokenizer's.
        offline = [f"variables.tokenizer={saved_tokenizer(tmp_path)}"]
    assert check(load_config(RECIPES[name], offline))


def test_t5_base_is_the_usual_schedule(capsys):
    config = load_config(RECIPES["t5_v1_1_base_c4"], ["tokenizer.name=./not-downloaded"])
    check(config)
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("247,577,856", "128 rows of 512 → 114 tokens", "65,536 steps", "TPU")
    )
    assert config.optimizer == {"name": "adamw_scaled", "lr": 2e-2}
    assert config.scheduler == {"name": "cosine_with_warmup", "t_warmup": "10000ba"}


@pytest.mark.parametrize("name", RECIPES)
def test_it_takes_a_step_when_scaled_down(name, tmp_path):
    small = local_model(name, tmp_path)
    if not small:
        sizes = TINY_SIZES["t5" if load_config(RECIPES[name]).model["name"] == "hf_t5" else "decoder"]
        small = [f"model.config_overrides={sizes | {'vocab_size': 384}}"]
        small += [f"tokenizer.name={saved_tokenizer(tmp_path)}"]
    small += ["device=cpu", "compile_config=null"]
    if name == "t5_lora":
        small += [f"variables.data={saved_pairs(tmp_path)}"]
    else:
        small += [f"variables.data={saved_corpus(tmp_path)}", "train_loader.dataset.eval_fraction=0.1"]
    small += ["max_seq_len=128", "global_train_batch_size=4", "max_duration=1ba", f"run_dir={tmp_path}/run"]

    train(load_config(RECIPES[name], small)).close()
    (loss,), (norm,) = (step_metrics(tmp_path / "run", key) for key in ("loss", "grad_norm"))
    assert abs(loss - math.log(384)) < 1.5 and norm > 0
