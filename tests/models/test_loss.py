import math

import composer
import pytest
import torch
from composer.core import DataSpec
from composer.metrics import LanguageCrossEntropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from foundry_ext import ComposerHFT5, HuggingFaceModelWithZLoss
from foundry_ext.errors import ConfigError
from tests.support.wrappers import (
    ARCHITECTURES,
    ONE_PER_FAMILY,
    assert_tensors_close,
    build,
    gradients,
    make_batch,
    plain_logits,
    plain_model,
    plain_terms,
)


def check_against_plain(wrapper, plain, batch):
    losses = wrapper.loss(wrapper(batch), batch)
    (3.7 * losses["total"]).backward()
    cross_entropy, z_term, _ = plain_terms(plain, batch, wrapper.z_loss)
    (3.7 * (cross_entropy + z_term)).backward()
    expected = {"total": cross_entropy + z_term, "cross_entropy": cross_entropy, "z_loss": z_term}
    assert_tensors_close(losses, expected)
    assert_tensors_close(gradients(wrapper.model), gradients(plain))


@pytest.mark.parametrize("flash_attn", ["auto", "disabled"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_every_gradient_match_float64_transformers(architecture, tied, flash_attn):
    wrapper = build(architecture, overrides={"tie_word_embeddings": tied}, z_loss=0.05, flash_attn=flash_attn)
    assert wrapper.fuses_head
    assert (wrapper.model.lm_head.weight is wrapper.model.get_input_embeddings().weight) == tied
    check_against_plain(wrapper, plain_model(wrapper), make_batch(wrapper))


@pytest.mark.parametrize("cap", ["final_logit_softcapping", "attn_logit_softcapping"])
def test_the_soft_caps_in_these_tests_matter(cap):
    capped, uncapped = build("gemma2"), build("gemma2", overrides={cap: None})
    batch = make_batch(capped)
    assert abs(capped(batch).loss - uncapped(batch).loss) > 3e-3


def test_a_family_that_scales_its_logits_is_still_exact():
    size = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = AutoConfig.for_model("granite", vocab_size=300, logits_scaling=0.25, **size)
    with pytest.warns(UserWarning, match="whole logits"):
        wrapper = HuggingFaceModelWithZLoss(AutoModelForCausalLM.from_config(config), z_loss=0.05)
    check_against_plain(wrapper, plain_model(wrapper), make_batch(wrapper))


@pytest.mark.parametrize("architecture", ["t5", "llama"])
def test_the_base_class_wraps_a_model_that_is_already_built(architecture, recwarn):
    source = build(architecture, overrides={"tie_word_embeddings": True})
    wrapper = HuggingFaceModelWithZLoss(model=plain_model(source, torch.float32), z_loss=0.05)
    check_against_plain(wrapper, plain_model(source), make_batch(wrapper))
    with pytest.raises(ConfigError, match="init_device can't apply"):
        HuggingFaceModelWithZLoss(source.model, init_device="meta")


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        dense = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and not t.is_sparse]
        self.size = max([self.size, *(t.numel() for t in dense)])
        return result


@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_a_step_never_holds_all_the_logits(architecture):
    wrapper = build(architecture, overrides={"vocab_size": 32768}, z_loss=1e-4)
    batch = make_batch(wrapper, label_counts=[63] * 16, length=64)
    with LargestTensor() as largest:
        outputs = wrapper(batch)
        wrapper.loss(outputs, batch)["total"].backward()
        for metric in wrapper.get_metrics(is_train=True).values():
            wrapper.update_metric(batch, wrapper.eval_forward(batch, outputs), metric)
    assert largest.size < 16 * 63 * 32768 * 0.6


@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_metrics_and_logits_match_plain_transformers(architecture):
    wrapper = build(architecture).eval()
    plain, batch = plain_model(wrapper), make_batch(wrapper)
    first_label = int(wrapper.shift_labels)
    batch["labels"][:, first_label] = plain_logits(plain, batch)[:, 0].argmax(-1)  # some must be right
    cross_entropy, _, accuracy = plain_terms(plain, batch, 0)
    metrics = {**wrapper.get_metrics(is_train=True), "FromLogits": LanguageCrossEntropy()}
    outputs = wrapper.eval_forward(batch)
    for metric in metrics.values():
        wrapper.update_metric(batch, outputs, metric)

    assert accuracy > 0
    assert metrics["MaskedAccuracy"].compute().item() == pytest.approx(accuracy.item())
    assert metrics["LanguagePerplexity"].compute().item() == pytest.approx(
        cross_entropy.exp().item(), rel=1e-4
    )
    for name in ("LanguageCrossEntropy", "FromLogits"):
        assert metrics[name].compute().item() == pytest.approx(cross_entropy.item(), rel=1e-5)
    real = batch["attention_mask"].bool()
    assert_tensors_close({"logits": outputs.logits[real]}, {"logits": plain_logits(plain, batch)[real]})


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_generation_matches_plain_transformers(architecture):
    wrapper = build(architecture).eval()
    prompt, settings = torch.tensor([[5, 9, 200, 31]]), {"max_new_tokens": 8, "do_sample": False}
    expected = plain_model(wrapper, torch.float32).eval().generate(prompt, pad_token_id=0, **settings)
    assert wrapper.generate(prompt, **settings).tolist() == expected.tolist()


@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_a_batch_without_labels_has_zero_loss_and_gradient(architecture):
    wrapper = build(architecture, z_loss=0.1)
    batch = make_batch(wrapper, label_counts=(0, 0))
    total = wrapper.loss(wrapper(batch), batch)["total"]
    total.backward()
    assert total == 0
    assert all(gradient.count_nonzero() == 0 for gradient in gradients(wrapper).values())


def test_no_label_is_predicted_across_a_document_boundary_or_from_padding():
    batch = {
        "labels": torch.tensor([[-100, 5, 6, 7, 8, 9]]),
        "attention_mask": torch.tensor([[0, 1, 1, 1, 1, 1]]),
        "sequence_id": torch.tensor([[0, 0, 0, 1, 1, 1]]),
    }
    assert build("llama").targets(batch).tolist() == [[-100, 6, -100, 8, 9, -100]]


def test_a_negative_z_loss_is_refused():
    with pytest.raises(ConfigError, match="z_loss"):
        build("llama", z_loss=-1e-4)


def test_a_fresh_untied_t5_starts_near_the_uniform_loss():
    torch.manual_seed(0)
    wrapper = ComposerHFT5({"flavor": "v1_1-small", "config_overrides": {"num_layers": 1}})
    assert wrapper(make_batch(wrapper)).cross_entropy.item() == pytest.approx(math.log(32128), abs=1.0)


@pytest.mark.parametrize("init_device", ["cpu", "meta"])
@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_a_plain_composer_trainer_takes_the_exact_step(architecture, init_device):
    reference = build(architecture, z_loss=0.05)
    plain, batch = plain_model(reference), make_batch(reference, label_counts=(1, 50, 0, 7), length=52)
    sum(plain_terms(plain, batch, 0.05)[:2]).backward()

    wrapper = build(architecture, z_loss=0.05, init_device=init_device)
    data = DataSpec([batch], get_num_tokens_in_batch=lambda rows: int((rows["labels"] != -100).sum()))
    trainer = composer.Trainer(
        model=wrapper,
        train_dataloader=data,
        optimizers=torch.optim.SGD(wrapper.parameters(), lr=1.0),
        max_duration="1ba",
        device_train_microbatch_size=1,
        accumulate_train_batch_on_tokens=True,
        progress_bar=False,
    )
    trainer.fit()
    moved = {name: plain.get_parameter(name) - p for name, p in wrapper.model.named_parameters()}
    assert_tensors_close(moved, gradients(plain), tolerance=1e-3)  # a difference of float32 weights
    assert set(trainer.state.total_loss_dict) == {
        f"loss/train/{term}" for term in ("total", "cross_entropy", "z_loss")
    }


def test_t5_is_refused_under_fp16_autocast():
    wrapper = build("t5")
    with pytest.raises(ConfigError, match="amp_bf16"), torch.autocast("cpu", dtype=torch.float16):
        wrapper(make_batch(wrapper))
