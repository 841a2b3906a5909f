import subprocess
import sys

import peft
import pytest
import transformers
from transformers.trainer_pt_utils import get_module_class_from_name

from foundry_ext import get_fsdp_config, get_fsdp_training_args, use_fsdp_v2
from tests.support.layouts import Case, build_wrapper, plain_twin
from tests.support.processes import run_ranks

BLOCKS = {
    "t5": "T5Block",
    "llama": "LlamaDecoderLayer",
    "gemma": "GemmaDecoderLayer",
    "gemma2": "Gemma2DecoderLayer",
    "gemma3": "Gemma3DecoderLayer",
}


def test_the_config_names_the_classes_and_turns_fsdp_v2_on():
    assert get_fsdp_config("A", "B") == {
        "transformer_layer_cls_to_wrap": ["A", "B"],
        "xla": True,
        "xla_fsdp_v2": True,
        "xla_fsdp_grad_ckpt": True,
    }


@pytest.mark.parametrize("names", [(), (["A"],), (transformers.LlamaModel,), ("",)])
def test_anything_but_class_names_is_refused(names):
    with pytest.raises(ValueError, match="names of the classes"):
        get_fsdp_config(*names)


@pytest.mark.parametrize("family", BLOCKS)
def test_training_arguments_take_the_result(family, tmp_path):
    model = plain_twin(Case(family, {}))
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, report_to=[], **get_fsdp_training_args(model)
    )
    assert arguments.fsdp is True
    assert arguments.fsdp_config["xla"] and arguments.fsdp_config["xla_fsdp_v2"]
    assert arguments.fsdp_config["transformer_layer_cls_to_wrap"] == [BLOCKS[family]]
    assert get_module_class_from_name(model, BLOCKS[family]) is not None


@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "prompt"],
)
def test_it_looks_through_peft(adapter):
    model = peft.get_peft_model(plain_twin(Case("llama", {})), adapter)
    assert get_fsdp_training_args(model)["fsdp_config"] == get_fsdp_config("LlamaDecoderLayer")


def test_it_looks_through_our_wrapper():
    wrapper = build_wrapper(Case("t5", {}), "meta")
    assert get_fsdp_training_args(wrapper)["fsdp_config"] == get_fsdp_config("T5Block")


def test_another_family_is_pointed_to_get_fsdp_config():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9))
    for unknown in (model, object()):
        with pytest.raises(ValueError, match="get_fsdp_config"):
            get_fsdp_training_args(unknown)


def test_importing_the_helpers_loads_neither_torch_nor_torch_xla():
    code = (
        "import sys; from foundry_ext import get_fsdp_config, get_fsdp_training_args, use_fsdp_v2; "
        "get_fsdp_config('A'); print(sorted({'torch', 'torch_xla'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def spmd_before_and_after():
    import torch_xla.runtime

    before = torch_xla.runtime.is_spmd()
    use_fsdp_v2()
    return before, torch_xla.runtime.is_spmd()


@pytest.mark.slow
def test_use_fsdp_v2_turns_spmd_on():
    pytest.importorskip("torch_xla")
    assert run_ranks(spmd_before_and_after, 1) == [(False, True)]


def test_use_fsdp_v2_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", None)
    with pytest.raises(ValueError, match=r"foundry-ext\[xla\]"):
        use_fsdp_v2()
