"""A sample of scripts/sweep_models.py, mixtures of experts, and hf_decoder."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, MistralForCausalLM

from foundry_ext import ComposerHFT5, HuggingFaceModelWithZLoss, get_train_spec, train
from foundry_ext.cli import main
from foundry_ext.config.layout import Layout, check_layout
from foundry_ext.errors import ConfigError
from foundry_ext.parallel.parallelize import refuse_varying_work
from foundry_ext.training.resolve import ResolvedRun
from tests.support import layouts
from tests.support.model_types import (
    assert_same_objective,
    keeps_documents_apart,
    load,
    load_plain,
    padded_batch,
    saved_tiny,
    starts_from_scratch,
)
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:.*whole logits")


@pytest.mark.parametrize(
    ("model_type", "packs"),
    [
        ("qwen3", True),
        ("mixtral", True),
        ("qwen3_moe", True),
        ("granitemoe", True),  # balanced through whole logits, since it scales them
        ("deepseek_v3", True),  # has a trained buffer
        ("gpt_oss", True),  # has attention sinks, and stacks its experts' biases
        ("qwen3_5_text", False),  # has recurrent layers, and norms that start at zero
        ("gpt2", True),
        ("doge", True),  # computes with its mask
        ("roberta", False),  # doesn't count positions from zero
        ("pegasus", False),  # has a fixed table of positions
        ("bart", False),  # leaves shifting to the caller
    ],
)
def test_a_decoder_trains_its_own_objective(model_type, packs, tmp_path):
    settings = {"logits_scaling": 0.5} if model_type == "granitemoe" else {}
    folder = saved_tiny(model_type, tmp_path, **settings)
    wrapper, plain = load(folder), load_plain(folder)
    assert_same_objective(wrapper, plain)
    assert keeps_documents_apart(wrapper, plain) == packs
    assert starts_from_scratch(folder)


@pytest.mark.parametrize("model_type", ["mt5", "umt5", "mbart", "m2m_100"])
def test_an_encoder_decoder_trains_its_own_objective(model_type, tmp_path):
    folder = saved_tiny(model_type, tmp_path, seq2seq=True)
    wrapper = load(folder)
    assert_same_objective(wrapper, load_plain(folder))
    if "t5" in model_type:
        assert type(wrapper) is ComposerHFT5 and wrapper.fuses_head
        assert wrapper.model.encoder.config._attn_implementation == "blockwise"


@pytest.mark.parametrize(
    ("model_type", "seq2seq", "settings", "reason"),
    [
        ("bert", False, {"is_decoder": False}, "isn't causal"),
        ("prophetnet", True, {}, "not the cross-entropy"),
        ("switch_transformers", True, {"output_router_logits": True}, "not the cross-entropy"),
    ],
)
def test_another_objective_is_refused(model_type, seq2seq, settings, reason, tmp_path):
    with pytest.raises(ConfigError, match=reason):
        load(saved_tiny(model_type, tmp_path, seq2seq, **settings))


def test_layers_that_share_keys_and_values_are_refused(tmp_path):
    AutoConfig.for_model("gemma3n_text", num_kv_shared_layers=5).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="num_kv_shared_layers"):
        load(tmp_path, pretrained=False, init_device="meta")


def test_a_term_that_only_the_models_code_knows_is_noticed(tmp_path):
    class Penalised(MistralForCausalLM):
        def forward(self, input_ids, labels=None, **inputs):
            outputs = super().forward(input_ids, labels=labels, **inputs)
            if labels is not None:
                outputs.loss += 1e-3 * outputs.logits.square().mean()
            return outputs

    class WithOwnLoss(HuggingFaceModelWithZLoss):
        def loss(self, outputs, batch):
            return {"total": outputs.loss}

    model = Penalised.from_pretrained(saved_tiny("mistral", tmp_path))
    with pytest.raises(ConfigError, match="overrides `loss`"):
        HuggingFaceModelWithZLoss(model)
    with pytest.warns(UserWarning, match="subclass's loss must"):
        WithOwnLoss(model)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return saved_tiny("mixtral", tmp_path_factory.mktemp("mixtral"), num_local_experts=8, vocab_size=384)


def test_the_balancing_loss_is_a_term_of_its_own(mixtral):
    wrapper, batch = load(mixtral), padded_batch(False)
    terms, own = wrapper.loss(wrapper(batch), batch), load_plain(mixtral)(**batch)
    torch.testing.assert_close(terms["load_balancing"], 0.1 * own.aux_loss)
    torch.testing.assert_close(terms["cross_entropy"], own.loss - 0.1 * own.aux_loss)
    assert wrapper.fuses_head and wrapper.config.output_router_logits
    assert wrapper({**batch, "attention_mask": 0 * batch["attention_mask"]}).loss.isfinite()
    without = load(mixtral, config_overrides={"output_router_logits": False})
    assert "load_balancing" not in without.loss(without(batch), batch)


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "qwen2_moe", "gpt2"])
def test_flops_are_those_of_the_active_experts(model_type, tmp_path):
    folder, tokens = saved_tiny(model_type, tmp_path), torch.arange(32).view(2, 16)
    with FlopCounterMode(display=False) as counter:
        load_plain(folder)(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    flops = load(folder).flops_per_batch({"input_ids": tokens, "labels": tokens})
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "phimoe"])
def test_an_expert_without_tokens_has_a_gradient_of_zero(model_type, tmp_path):
    wrapper, tokens = load(saved_tiny(model_type, tmp_path)), torch.tensor([[5]])
    wrapper({"input_ids": tokens}).logits.sum().backward()
    experts = [one for name, each in wrapper.named_parameters() if ".experts." in name for one in each.grad]
    assert sum(bool(gradient.any()) for gradient in experts) == len(experts) // 2


def sharded_gradients(folders, dropping):
    with pytest.raises(ConfigError, match=r"LayerDrop .* set layerdrop to 0"):
        layouts.lay_out(layouts.Case("", {"shard": 2}), wrapper=load(dropping))
    case = layouts.Case("", {"shard": 2}, run={"activation_checkpointing": True})
    return [
        layouts.one_step(*layouts.lay_out(case, wrapper=load(each)), 0, 1)["gradients"] for each in folders
    ]


@pytest.mark.slow
def test_under_fsdp_experts_are_exact_and_layerdrop_is_refused(mixtral, tmp_path):
    folders, batch = [mixtral, saved_tiny("deepseek_v3", tmp_path / "idle")], layouts.global_batch(0, False)
    found = run_ranks(sharded_gradients, 2, folders, saved_tiny("opt", tmp_path / "opt", layerdrop=0.5))[0]
    counts = load(mixtral).targets(batch).ne(-100).sum(1)
    for folder, gradients in zip(folders, found, strict=True):
        plain = load_plain(folder)
        for row in counts.nonzero().flatten().tolist():  # The balancing loss is each microbatch's own.
            (plain(**layouts.rows_of(batch, row, row + 1)).loss * counts[row] / counts.sum()).backward()
        for name, parameter in plain.named_parameters():
            expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            torch.testing.assert_close(gradients[name], expected, rtol=1e-4, atol=1e-6)


def test_a_split_that_would_be_wrong_is_refused(mixtral, tmp_path):
    def check(folder, **layout):
        limits = ResolvedRun(None, get_train_spec("hf_decoder"), None).split_limits(load(folder))
        check_layout(Layout(**layout), limits, 8, None)

    check(mixtral, tensor=2)
    with pytest.raises(ConfigError, match="load-balancing"):
        check(mixtral, pipeline=2)
    with pytest.raises(ConfigError, match="hasn't been verified for diffllama"):
        check(saved_tiny("diffllama", tmp_path), tensor=2)


def test_hf_decoder_trains_from_a_yaml_alone(mixtral, tmp_path):
    model = {"name": "hf_decoder", "pretrained_model_name_or_path": str(mixtral), "init_device": "mixed"}
    settings = {"max_duration": "1ba", "train_loader__dataset__mask_documents": True}
    wrapper = train(tiny_config("llama", tmp_path, model=model, **settings)).state.model.eval()
    step = read_metrics(tmp_path / "run")[0]
    assert step["load_balancing"] > 0.1
    assert step["loss"] == pytest.approx(step["cross_entropy"] + step["load_balancing"])
    assert main(["check", str(tmp_path / "run/config.yaml")]) == 0
    with pytest.raises(ConfigError, match="XLA can't split"):
        refuse_varying_work(wrapper, Layout(shard=2), "xla")
    exported, batch = AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf"), padded_batch(False)
    torch.testing.assert_close(exported(**batch).loss, wrapper(batch).loss)


def test_a_model_that_cannot_be_shrunk_is_compared_at_its_real_size(tmp_path, monkeypatch):
    monkeypatch.setattr("foundry_ext.models.miniature._MOST_PARAMETERS", 0)
    folder = saved_tiny("mistral", tmp_path / "right")
    assert load(folder).fuses_head
    with pytest.raises(ConfigError, match="init_device: cpu"):
        load(folder, init_device="mixed")
    with pytest.raises(ConfigError, match="isn't causal"):
        load(saved_tiny("bert", tmp_path / "wrong", is_decoder=False))


def test_hidden_states_that_an_export_would_not_compute_are_refused(tmp_path):
    class Scaled(HuggingFaceModelWithZLoss):
        def hidden_states(self, batch):
            return super().hidden_states(batch) / 4

    right, wrong = (saved_tiny("granite", tmp_path / str(by), logits_scaling=by) for by in (4.0, 2.0))
    assert Scaled(pretrained_model_name_or_path=str(right)).fuses_head
    with pytest.raises(ConfigError, match="an export would compute other logits"):
        Scaled(pretrained_model_name_or_path=str(wrong))


def test_weights_published_without_the_backbones_name_load(tmp_path):
    plain = load_plain(saved_tiny("gpt2", tmp_path / "old"))
    plain.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({key.removeprefix("transformer."): value for key, value in load_file(file).items()}, file)
    assert_same_objective(load(tmp_path), plain)
