import dataclasses
import subprocess
import sys

import pytest
import torch
from composer.core import Callback
from composer.optim import ConstantScheduler

import foundry_ext
from foundry_ext import (
    BaseModelArgs,
    ComposerHFLlama,
    ModelProtocol,
    TrainSpec,
    apply_to_train_specs,
    get_train_spec,
    register_train_spec,
    train,
)
from foundry_ext.errors import ConfigError
from tests.support.observing import train_with
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config
from tests.support.tokenizers import tiny_tokenizer

pytestmark = pytest.mark.usefixtures("restored_specs")


def test_importing_the_package_loads_no_torch():
    code = "import sys, foundry_ext; foundry_ext.BaseModelArgs; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_public_name_loads():
    assert all(getattr(foundry_ext, name).__name__ == name for name in foundry_ext.__all__)


def test_a_duplicate_or_unknown_name_is_a_value_error():
    with pytest.raises(ValueError, match="already registered"):
        register_train_spec(TrainSpec(name="hf_t5", cls=ComposerHFLlama))
    with pytest.raises(ValueError, match="Did you mean 'hf_llama'"):
        get_train_spec("hf_lama")


def test_apply_replaces_every_spec_or_none():
    with pytest.raises(ValueError, match="Return a TrainSpec"):
        apply_to_train_specs(lambda spec: None)
    assert isinstance(get_train_spec("hf_t5").cls, ModelProtocol)
    apply_to_train_specs(lambda spec: dataclasses.replace(spec, pipelining_fn=None))
    assert [get_train_spec(name).pipelining_fn for name in ("hf_t5", "hf_llama", "hf_gemma")] == [None] * 3


class Marked(ComposerHFLlama):
    pass


class StepCounter(Callback):
    steps = 0

    def batch_end(self, state, logger):
        self.steps += 1


def freeze_the_norm(model, runtime, config):
    model.model.model.norm.requires_grad_(False)


def halve_the_batch(loader_config, tokenizer, context):
    from foundry_ext.data.loaders import build_dataloader

    return build_dataloader(loader_config, tokenizer, dataclasses.replace(context, batch_size=4))


def doubled_loss(model, config):
    return lambda outputs, batch: {"total": 2 * outputs.cross_entropy, "cross_entropy": outputs.cross_entropy}


NARROW = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
FIELDS = {
    "cls": (Marked, lambda state: type(state.model) is Marked),
    "config": ({"debug": BaseModelArgs(NARROW)}, lambda state: state.model.config.hidden_size == 16),
    "parallelize_fn": (freeze_the_norm, lambda state: bool((state.model.model.model.norm.weight == 1).all())),
    "build_optimizers_fn": (
        lambda model, config: torch.optim.SGD(model.parameters(), lr=config["lr"]),
        lambda state: type(state.optimizers[0]) is torch.optim.SGD,
    ),
    "build_lr_schedulers_fn": (
        lambda config: ConstantScheduler(alpha=0.5),
        lambda state: state.step_record["lr"] == 5e-4,
    ),
    "build_dataloader_fn": (halve_the_batch, lambda state: state.step_record["tokens"] == 4 * 32),
    "build_tokenizer_fn": (
        lambda config: tiny_tokenizer(sentinels=False),
        lambda state: len(state.model.tokenizer) == 259,
    ),
    "build_loss_fn": (
        doubled_loss,
        lambda state: state.step_record["loss"] == 2 * state.step_record["cross_entropy"],
    ),
    "build_metrics_processor_fn": (
        lambda config: StepCounter(),
        lambda state: any(getattr(callback, "steps", 0) == 2 for callback in state.callbacks),
    ),
}


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    return train(tiny_config("llama", tmp_path_factory.mktemp("unchanged"), max_duration="2ba")).state


@pytest.mark.parametrize("field", FIELDS)
def test_each_field_drives_the_run(field, unchanged, tmp_path):
    value, has_effect = FIELDS[field]
    assert not has_effect(unchanged)
    assert has_effect(train_with(tiny_config("llama", tmp_path, max_duration="2ba"), **{field: value}).state)


def test_no_field_is_left_untested():
    assert {field.name for field in dataclasses.fields(TrainSpec)} == {*FIELDS, "name", "pipelining_fn"}


def test_a_registered_name_is_trained_and_no_tokenizer_function_means_the_usual_one(tmp_path):
    register_train_spec(TrainSpec("marked", Marked, Marked.flavors, build_tokenizer_fn=None))
    model = train(tiny_config("llama", tmp_path, model__name="marked")).state.model
    assert (type(model), len(model.tokenizer)) == (Marked, 359)
    assert len(step_metrics(tmp_path / "run", "loss")) == 4


def train_with_and_without_a_pipelining_fn(config):
    default, calls = get_train_spec("hf_llama").pipelining_fn, []
    with pytest.raises(ConfigError, match="no pipelining_fn"):
        train_with(config, pipelining_fn=None)
    trainer = train_with(config, pipelining_fn=lambda *args: calls.append(default(*args)))
    return len(calls), [name for name, _ in trainer.state.model.named_parameters() if "up_proj" in name]


@pytest.mark.slow
def test_the_pipelining_fn_cuts_the_model(tmp_path):
    config = tiny_config("llama", tmp_path, max_duration="1ba", parallelism={"pipeline": 2})
    expected = [(1, [f"model.model.layers.{rank}.mlp.up_proj.weight"]) for rank in range(2)]
    assert run_ranks(train_with_and_without_a_pipelining_fn, 2, config) == expected
