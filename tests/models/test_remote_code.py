"""Models that bring their own code. Loading one changes transformers' registries, hence the processes."""

import pytest
from transformers import AutoModelForCausalLM, dynamic_module_utils

from foundry_ext import ComposerHFLlama, train
from tests.support.processes import run_ranks
from tests.support.runs import tiny_config
from tests.support.stand_ins import saved_model

pytestmark = pytest.mark.slow


@pytest.fixture
def options(tmp_path):
    folder = saved_model(tmp_path, "llama")
    (folder / "custom.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Custom(LlamaForCausalLM):\n    pass\n"
    )
    config = folder / "config.json"
    config.write_text(
        config.read_text().replace("{", '{"auto_map": {"AutoModelForCausalLM": "custom.Custom"},', 1)
    )
    return {"name": "hf_llama", "pretrained_model_name_or_path": str(folder), "use_auth_token": "secret"}


def classes_built(options, folder):
    dynamic_module_utils.HF_MODULES_CACHE = str(folder / "modules")
    return [type(ComposerHFLlama(options, trust_remote_code=trust).model).__name__ for trust in (False, True)]


def test_the_code_runs_only_when_trusted(options, tmp_path):
    assert run_ranks(classes_built, 1, options, tmp_path) == [["LlamaForCausalLM", "Custom"]]


def train_and_load(options, folder):
    dynamic_module_utils.HF_MODULES_CACHE = str(folder / "modules")
    train(tiny_config("llama", folder, model={**options, "trust_remote_code": True}, max_duration="1ba"))
    return type(AutoModelForCausalLM.from_pretrained(folder / "run/hf", trust_remote_code=True)).__name__


@pytest.mark.parametrize("more", [{}, {"peft_config": {"r": 2, "target_modules": ["q_proj"]}}])
def test_the_final_folder_loads_as_that_class(options, more, tmp_path):
    assert run_ranks(train_and_load, 1, options | more, tmp_path) == ["Custom"]
