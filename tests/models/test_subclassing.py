import sys

import pytest
import torch
import yaml
from torch.distributed.tensor import DTensor

from foundry_ext import ComposerHFLlama, TrainSpec, get_train_spec, register_train_spec, train
from foundry_ext.errors import ConfigError
from tests.support.docs import examples
from tests.support.observing import FirstGradients, train_with
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, step_metrics, tiny_config
from tests.support.wrappers import (
    ONE_PER_FAMILY,
    assert_same_weights,
    assert_tensors_close,
    build,
    gradients,
    make_batch,
    plain_logits,
    plain_model,
    plain_terms,
)

pytestmark = pytest.mark.usefixtures("restored_specs")
IN_PYTHON, QWEN2 = examples("docs/models.md", "python")[:2]


def test_the_manuals_examples_run():
    names = {}
    exec(IN_PYTHON, names)
    assert names["wrapper"].model.shared.weight.grad.any()
    (overrides,) = examples("docs/models.md", "yaml")
    assert build("llama", overrides=yaml.safe_load(overrides)["config_overrides"]).config.head_dim == 256


def qwen2_config(tmp_path, **changes):
    tmp_path.mkdir(exist_ok=True)
    (tmp_path / "qwen2.py").write_text(QWEN2)
    settings = {"code_paths": [str(tmp_path / "qwen2.py")], "model__name": "hf_qwen2", "max_duration": "2ba"}
    return tiny_config("llama", tmp_path, **settings, **changes)


def test_the_manuals_new_family_is_short_and_exact(tmp_path):
    assert len(QWEN2.splitlines()) < 30
    wrapper = train(qwen2_config(tmp_path, model__init_device="meta")).state.model
    assert wrapper.fuses_head
    plain, batch = plain_model(wrapper), make_batch(wrapper)
    wrapper(batch).loss.backward()
    sum(plain_terms(plain, batch, 1e-3)[:2]).backward()
    assert_tensors_close(gradients(wrapper.model), gradients(plain))


def train_and_describe(configs):
    models = [train(config).state.model for config in configs]
    return [isinstance(model.model.model.layers[0].mlp.up_proj.weight, DTensor) for model in models]


@pytest.mark.slow
def test_the_new_family_shards_with_no_more_code(tmp_path):
    layouts = {"shard": "mixed", "tensor": "meta"}
    configs = [
        qwen2_config(tmp_path / axis, parallelism={axis: 2}, model__init_device=device)
        for axis, device in layouts.items()
    ]
    configs[1]["code_paths"] = None  # already registered by then
    assert run_ranks(train_and_describe, 2, configs) == [[True, True]] * 2
    train(qwen2_config(tmp_path))
    for axis in layouts:
        for key in ("loss", "grad_norm"):
            expected = step_metrics(tmp_path / "run", key)
            assert step_metrics(tmp_path / axis / "run", key) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("target", ["family", "family:SPEC"])
def test_a_family_arrives_through_an_entry_point(target, tmp_path, monkeypatch):
    source = QWEN2 if target == "family" else QWEN2.replace("register_train_spec(T", "SPEC = (T")
    (tmp_path / "family.py").write_text(source)
    (tmp_path / "family-1.dist-info").mkdir()
    (tmp_path / "family-1.dist-info/METADATA").write_text("Name: family\nVersion: 1\n")
    (tmp_path / "family-1.dist-info/entry_points.txt").write_text(
        f"[foundry_ext.train_specs]\nqwen2 = {target}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("foundry_ext.training.specs._installed_specs_loaded", False)
    try:
        assert get_train_spec("hf_qwen2").cls.__name__ == "ComposerHFQwen2"
    finally:
        sys.modules.pop("family", None)


class Smoothed(ComposerHFLlama):
    def loss(self, outputs, batch):
        logits, targets = outputs.logits.flatten(0, 1), self.targets(batch).flatten()
        return {
            "total": torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.2),
            "extra": outputs.z_loss,
        }


def test_a_subclass_replaces_the_loss(tmp_path):
    class Probe(FirstGradients):
        def before_train_batch(self, state, logger):
            self.plain, self.batch = plain_model(state.model), state.batch

    probe = Probe()
    config = tiny_config("llama", tmp_path, max_duration="1ba", device_train_microbatch_size=2)
    train_with(config, cls=Smoothed, build_metrics_processor_fn=lambda _: probe)
    logits, labels = plain_logits(probe.plain, probe.batch)[:, :-1], probe.batch["labels"][:, 1:]
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2).backward()
    assert_tensors_close(probe.gradients, gradients(probe.plain))
    assert read_metrics(tmp_path / "run")[0]["extra"] > 0


@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_a_transformed_model_is_the_same_on_every_init_device(architecture):
    class Transformed(type(build(architecture))):
        def transform_model(self, model):
            model.get_input_embeddings().requires_grad_(False)
            model.probe = torch.nn.Linear(3, 3)
            return model

    on_cpu = build(architecture, cls=Transformed)
    for init_device in ("meta", "mixed"):
        other = build(architecture, cls=Transformed, init_device=init_device).to("cpu")
        assert_same_weights(other.state_dict(), on_cpu.state_dict())
        assert not other.model.get_input_embeddings().weight.requires_grad


def test_editing_weights_works_on_the_cpu_and_is_refused_where_it_would_be_lost(tmp_path):
    class Zeroed(ComposerHFLlama):
        def transform_model(self, model):
            model.model.norm.weight.data.zero_()
            return model

    assert not build("llama", cls=Zeroed).model.model.norm.weight.any()
    register_train_spec(TrainSpec("zeroed", Zeroed, Zeroed.flavors))
    for init_device in ("meta", "mixed"):
        with pytest.raises(ConfigError, match="init_device: cpu"):
            train(tiny_config("llama", tmp_path, model__name="zeroed", model__init_device=init_device))
