import subprocess
import sys

import peft
import pytest
import torch
import transformers
from transformers.trainer_pt_utils import get_module_class_from_name

from foundry_ext import get_fsdp_config, get_fsdp_training_args, use_fsdp_v2
from tests.support.layouts import Case, build_wrapper, descend, plain_twin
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


TOKENS = torch.arange(8)


def losses_of_transformers_trainer(folder):
    import torch_xla.runtime

    assert not torch_xla.runtime.is_spmd()
    use_fsdp_v2()
    assert torch_xla.runtime.is_spmd()
    model = plain_twin(Case("llama", {}, sizes={"num_hidden_layers": 1})).float()
    sgd = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    steps = {"max_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, **sgd, **steps, **get_fsdp_training_args(model))
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": TOKENS, "labels": TOKENS}] * 8
    )
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.slow
@pytest.mark.xla
def test_transformers_trainer_takes_the_steps_of_a_plain_loop(tmp_path):
    [losses] = run_ranks(losses_of_transformers_trainer, 1, tmp_path, env={"CPU_NUM_DEVICES": "2"})
    model = plain_twin(Case("llama", {}, sizes={"num_hidden_layers": 1}))
    first = model(TOKENS[None], labels=TOKENS[None]).loss
    first.backward()
    descend(model, 0.1)
    second = model(TOKENS[None], labels=TOKENS[None]).loss
    assert losses == pytest.approx([first.item(), second.item()], abs=1e-4)


def test_use_fsdp_v2_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", None)
    with pytest.raises(ValueError, match=r"foundry_ext\.install xla"):
        use_fsdp_v2()
