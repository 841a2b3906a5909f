"""A subclass's own options and modules: the manual's distillation, with a trained probe added."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from foundry_ext import get_train_spec, train
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.cli import main
from foundry_ext.errors import ConfigError
from tests.support.checkpoints import saved_tensors
from tests.support.docs import examples
from tests.support.observing import train_with
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config
from tests.support.tokenizers import tiny_tokenizer
from tests.support.wrappers import (
    assert_tensors_close,
    build,
    gradients,
    make_batch,
    plain_logits,
    plain_model,
)

pytestmark = pytest.mark.usefixtures("restored_specs")
DISTILLATION = examples("docs/distillation.md", "python")[0]
PROBE = """

class Probed(Distilled):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.probe = torch.nn.Linear(self.config.hidden_size, 3)

    def loss(self, outputs, batch):
        terms = super().loss(outputs, batch)
        errors = (self.probe(outputs.hidden) - 1).square().sum(-1) * (self.targets(batch) != -100)
        return {**terms, "total": terms["total"] + errors.sum() / outputs.count}


register_train_spec(TrainSpec(name="probed", cls=Probed, config=Probed.flavors))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distillation")
    teacher = build("llama", seed=3, overrides={"attention_dropout": 0.5, "num_hidden_layers": 1})
    plain_model(teacher, torch.float32).save_pretrained(folder / "teacher")
    (folder / "plugin.py").write_text(DISTILLATION + PROBE)
    return folder


def config(root, name, steps, **changes):
    shutil.copy(root / "plugin.py", root / f"{name}.py")  # a file is imported once, and specs are restored
    settings = {
        "code_paths": [str(root / f"{name}.py")],
        "run_dir": str(root / name),
        "max_duration": f"{steps}ba",
        "model__name": "probed",
        "model__teacher": str(root / "teacher"),
        "model__alpha": 0.3,
        "optimizer__lr": 0.01,
    }
    return tiny_config("llama", root, **settings | changes)


def test_the_manuals_distillation_is_short_and_exact(root):
    assert len(DISTILLATION.splitlines()) <= 42
    exec(DISTILLATION, {"__name__": __name__})
    options = {"teacher": str(root / "teacher"), "alpha": 0.3, "temperature": 1.5}
    wrapper = build("llama", cls=get_train_spec("distilled").cls, **options).train()
    batch, student = make_batch(wrapper), plain_model(wrapper)
    wrapper.loss(wrapper(batch), batch)["total"].backward()

    counted = batch["labels"][:, 1:] != -100
    ours, theirs = (
        plain_logits(model, batch)[:, :-1][counted]
        for model in (student, plain_model(wrapper.teacher).eval())
    )
    wanted = (theirs.detach() / 1.5).softmax(-1)
    divergence = (wanted * (wanted.log() - (ours / 1.5).log_softmax(-1))).sum(-1).mean()
    cross_entropy = torch.nn.functional.cross_entropy(ours, batch["labels"][:, 1:][counted])
    (0.7 * cross_entropy + 0.3 * 1.5**2 * divergence).backward()
    assert_tensors_close(gradients(wrapper.model), gradients(student))
    assert not gradients(wrapper.teacher)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model__alpha": 2}, "model.alpha: expected at most 1"),
        ({"model__temperature": "warm"}, "model.temperature: expected a number"),
        ({"model__alhpa": 0.1}, "Did you mean 'alpha'"),
    ],
)
def test_a_declared_option_is_checked(root, change, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(config(root, tmp_path.name, 1, **change))


def test_a_declared_option_applies_to_a_built_model():
    class Scaled(get_train_spec("hf_llama").cls):
        class Options(get_train_spec("hf_llama").cls.Options):
            alpha: float = 0.5

    assert Scaled(build("llama").model, tiny_tokenizer(), alpha="0.25").options.alpha == 0.25


@pytest.fixture(scope="module")
def unbroken(root):
    run_ranks(train_in_turn, 1, [config(root, "unbroken", 6)])
    return root / "unbroken"


def train_in_turn(configs):
    """Whether each run's teacher and probe were sharded."""
    models = [train({**each, "code_paths": configs[0]["code_paths"]}).state.model for each in configs]
    return [
        [
            isinstance(each, DTensor)
            for each in (next(model.teacher.block_lists()[0].parameters()), model.probe.weight)
        ]
        for model in models
    ]


def assert_on_the_curve(run, unbroken):
    for key in ("loss", "grad_norm", "distillation"):
        seen = step_metrics(run, key)
        assert seen == pytest.approx(step_metrics(unbroken, key)[: len(seen)], rel=2e-4), (run.name, key)


@pytest.mark.slow
def test_own_modules_start_alike_and_are_sharded_saved_and_resumed_on_every_layout(root, unbroken):
    axes = {"tensor": "meta", "shard": "mixed", "pipeline": "cpu", "context": "meta", "replicate": "meta"}
    configs = [
        config(root, "moving", steps, parallelism={axis: 2}, model__init_device=device)
        for steps, (axis, device) in enumerate(axes.items(), 1)
    ]
    assert run_ranks(train_in_turn, 2, configs)[0] == [[axis in ("shard", "context")] * 2 for axis in axes]
    run_ranks(train_in_turn, 1, [config(root, "moving", 6, device="cpu")])
    assert step_metrics(root / "moving", "step") == [1, 2, 3, 4, 5, 6]
    assert_on_the_curve(root / "moving", unbroken)


@pytest.mark.slow
@pytest.mark.xla
def test_own_modules_train_and_resume_on_xla(root, unbroken):
    configs = [config(root, "xla", steps, device="xla", parallelism={"shard": 2}) for steps in (1, 2)]
    run_ranks(train_in_turn, 1, configs, env={"CPU_NUM_DEVICES": "2"})
    assert step_metrics(root / "xla", "step") == [1, 2]
    assert_on_the_curve(root / "xla", unbroken)


@pytest.mark.slow
def test_own_modules_are_in_checkpoints_and_the_trained_ones_in_exports(root, unbroken, tmp_path):
    saved = " ".join(saved_tensors(unbroken))
    assert (
        "['wrapper.probe.weight']['exp_avg']" in saved and "wrapper.teacher.model.model.norm.weight" in saved
    )
    expected = {name for name, _ in build("llama").model.named_parameters()}
    for folder in (unbroken / "hf", export(unbroken, tmp_path / "out")):
        assert set(load_file(folder / "model.safetensors")) == expected
        assert set(load_file(folder / "subclass/weights.safetensors")) == {"probe.weight", "probe.bias"}
    train(tiny_config("llama", tmp_path, load_path=str(unbroken), load_weights_only=True, max_duration="1ba"))
    assert (
        step_metrics(tmp_path / "run", "cross_entropy")[0] < step_metrics(unbroken, "cross_entropy")[0] - 0.3
    )
    assert main(["check", str(unbroken / "config.yaml")]) == 0


def test_a_subclasss_buffer_is_resumed_from_a_checkpoint_of_only_the_adapter(tmp_path):
    class Counting(get_train_spec("hf_llama").cls):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.register_buffer("seen", torch.zeros(()))

        def loss(self, outputs, batch):
            self.seen += len(batch["labels"])
            return super().loss(outputs, batch)

    lora = {
        "model__peft_config": {"r": 2, "target_modules": ["q_proj"]},
        "model__should_save_peft_only": True,
    }
    for steps in (1, 2):
        trainer = train_with(tiny_config("llama", tmp_path, max_duration=f"{steps}ba", **lora), cls=Counting)
    assert trainer.state.model.seen == 16
