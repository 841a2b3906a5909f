"""One step of `train`, against plain transformers in float64."""

import math

import pytest
import torch
from composer.core import Callback, DataSpec

from foundry_ext import train
from foundry_ext.config import parse_config
from foundry_ext.config.hardware import Devices
from foundry_ext.config.placement import place_run
from foundry_ext.errors import ConfigError, TrainingError
from tests.support.observing import FirstGradients, train_with
from tests.support.runs import FAMILIES, read_metrics, step_metrics, tiny_config
from tests.support.wrappers import (
    assert_same_weights,
    assert_tensors_close,
    gradients,
    make_batch,
    plain_model,
    plain_terms,
)


class OneBatch(FirstGradients):
    """Feeds the run rows with 1, 50, 0 and 7 labels, and keeps the model as it was before the step."""

    def before_train_batch(self, state, logger):
        self.plain = plain_model(state.model)

    def batch_start(self, state, logger):
        state.batch = self.batch = make_batch(state.model, label_counts=(1, 50, 0, 7), length=52)


def one_step(family, tmp_path, **settings):
    probe = OneBatch()
    config = tiny_config(
        family, tmp_path, max_duration="1ba", global_train_batch_size=4, model__z_loss=0.05, **settings
    )
    trainer = train_with(config, build_metrics_processor_fn=lambda _: probe)
    return probe, trainer, read_metrics(tmp_path / "run")[0]


@pytest.mark.parametrize(
    "settings",
    [*({"device_train_microbatch_size": rows} for rows in (1, 2, 3, 4)), {"activation_checkpointing": True}],
    ids=str,
)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_the_mean_over_all_labels_however_the_batch_is_split(family, settings, tmp_path):
    probe, trainer, record = one_step(family, tmp_path, **settings)
    cross_entropy, z_term, accuracy = plain_terms(probe.plain, probe.batch, 0.05)
    (cross_entropy + z_term).backward()
    expected = gradients(probe.plain)
    assert_tensors_close(probe.gradients, expected)
    norm = math.hypot(*(gradient.norm() for gradient in expected.values()))
    logged = [record[key] for key in ("loss", "cross_entropy", "z_loss", "grad_norm")]
    assert logged == pytest.approx(
        [(cross_entropy + z_term).item(), cross_entropy.item(), z_term.item(), norm], rel=1e-5
    )
    metrics = trainer.state.train_metric_values
    assert metrics["LanguageCrossEntropy"].item() == pytest.approx(cross_entropy.item(), rel=1e-5)
    assert metrics["MaskedAccuracy"].item() == pytest.approx(accuracy.item())


def test_accumulating_on_samples_weights_every_microbatch_alike(tmp_path):
    probe, _, _ = one_step(
        "llama", tmp_path, accumulate_train_batch_on_tokens=False, device_train_microbatch_size=2
    )
    for rows in (slice(0, 2), slice(2, 4)):
        half = {name: tensor[rows] for name, tensor in probe.batch.items()}
        (sum(plain_terms(probe.plain, half, 0.05)[:2]) / 2).backward()
    assert_tensors_close(probe.gradients, gradients(probe.plain))


@pytest.mark.parametrize(
    ("kind", "clip"), [("norm", torch.nn.utils.clip_grad_norm_), ("value", torch.nn.utils.clip_grad_value_)]
)
def test_clipping_is_torchs_and_the_logged_norm_is_from_before_it(kind, clip, tmp_path):
    clipping = {"gradient_clipping": {"clipping_type": kind, "clipping_threshold": 0.01}}
    probe, _, record = one_step("llama", tmp_path, algorithms=clipping)
    sum(plain_terms(probe.plain, probe.batch, 0.05)[:2]).backward()
    assert record["grad_norm"] == pytest.approx(
        math.hypot(*(g.norm() for g in gradients(probe.plain).values())), rel=1e-5
    )
    clip(probe.plain.parameters(), 0.01)
    assert_tensors_close(probe.gradients, gradients(probe.plain))


@pytest.mark.parametrize("precision", ["amp_bf16", "amp_fp16"])
def test_mixed_precision_gives_the_unscaled_gradient(precision, tmp_path):
    probe, _, record = one_step("llama", tmp_path, precision=precision)
    total = sum(plain_terms(probe.plain, probe.batch, 0.05)[:2])
    total.backward()
    assert abs(record["loss"] - total.item()) < 2e-2
    assert_tensors_close(probe.gradients, gradients(probe.plain), tolerance=0.05)
    # It did run in 16 bits. The loss can't show that, since its rounding errors may cancel.
    with pytest.raises(AssertionError, match="is off by"):
        assert_tensors_close(probe.gradients, gradients(probe.plain))


def test_t5_in_fp16_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(ConfigError, match="amp_bf16"):
        train(tiny_config("t5", tmp_path, precision="amp_fp16", only_composer_checkpoint=True))


def test_every_nth_block_is_recomputed(tmp_path):
    class CountCalls(Callback):
        def fit_start(self, state, logger):
            self.calls = []
            for index, block in enumerate(state.model.block_lists()[0]):
                block.self_attn.register_forward_pre_hook(lambda *_, index=index: self.calls.append(index))

    counter = CountCalls()
    settings = {
        "activation_checkpointing": 2,
        "model__config_overrides": {"num_hidden_layers": 3},
        "max_duration": "1ba",
    }
    train_with(tiny_config("llama", tmp_path, **settings), build_metrics_processor_fn=lambda _: counter)
    assert counter.calls == [0, 1, 2, 2, 0]


class Poison(Callback):
    """Makes one gradient infinite in some steps, and keeps the weights from before each step."""

    def __init__(self, steps):
        self.steps, self.weights = steps, {}

    def batch_start(self, state, logger):
        self.model = state.model
        self.weights[int(state.timestamp.batch) + 1] = {
            k: v.clone() for k, v in state.model.state_dict().items()
        }

    def after_backward(self, state, logger):
        if int(state.timestamp.batch) + 1 in self.steps:
            list(state.model.parameters())[3].grad[0] = math.inf


def test_a_non_finite_gradient_stops_the_run_before_the_weights(tmp_path):
    poison = Poison({2})
    with pytest.raises(TrainingError, match=r"Step 2 is not finite.*max_skipped_steps"):
        train_with(tiny_config("llama", tmp_path), build_metrics_processor_fn=lambda _: poison)
    assert_same_weights(poison.model.state_dict(), poison.weights[2])


def test_so_many_steps_may_be_skipped_and_no_more(tmp_path):
    poison = Poison({2, 4})
    with pytest.raises(TrainingError, match="Step 4"), pytest.warns(UserWarning, match="Step 2.*skipped"):
        train_with(
            tiny_config("llama", tmp_path, max_skipped_steps=1), build_metrics_processor_fn=lambda _: poison
        )
    assert_same_weights(poison.weights[3], poison.weights[2])
    assert [(r["grad_norm"] is None, "skipped" in r) for r in read_metrics(tmp_path / "run")] == [
        (False, False),
        (True, True),
        (False, False),
    ]


def test_an_fp16_overflow_halves_the_loss_scale_and_is_no_fault(tmp_path):
    poison = Poison({2})
    config = tiny_config("llama", tmp_path, precision="amp_fp16")
    trainer = train_with(config, build_metrics_processor_fn=lambda _: poison)
    assert_same_weights(poison.weights[3], poison.weights[2])
    assert trainer.state.scaler.get_scale() == 2**15
    assert step_metrics(tmp_path / "run", "step") == [1, 2, 3, 4]


def test_a_loader_without_token_counts_still_gives_the_exact_gradient(tmp_path):
    probe = OneBatch()
    config = tiny_config(
        "t5", tmp_path, max_duration="1ba", device_train_microbatch_size=1, model__z_loss=0.05
    )
    train_with(
        config,
        build_metrics_processor_fn=lambda _: probe,
        build_dataloader_fn=lambda *_: DataSpec([{"input_ids": torch.ones(4, 52)}]),
    )
    sum(plain_terms(probe.plain, probe.batch, 0.05)[:2]).backward()
    assert_tensors_close(probe.gradients, gradients(probe.plain))


@pytest.mark.parametrize(
    ("batch", "length", "stages", "rows"),
    [(8, 32, 1, 8), (24, 512, 1, 8), (14, 512, 1, 7), (8, 9000, 1, 1), (8, 32, 4, 2)],
)
def test_the_default_microbatch_divides_the_batch(tmp_path, batch, length, stages, rows):
    sizes = {"global_train_batch_size": batch, "max_seq_len": length, "parallelism__pipeline": stages}
    config = parse_config(tiny_config("llama", tmp_path, **sizes))
    assert place_run(config, Devices("cpu", stages, has_bf16=False)).microbatch_size == rows


def test_a_gpu_that_is_not_there_is_refused(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.raises(ConfigError, match="device: auto"):
        train(tiny_config("llama", tmp_path, device="gpu"))
