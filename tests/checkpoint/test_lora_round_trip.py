"""Whatever LoRA setting is accepted, the adapter and the merged model give the trained model's logits."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from foundry_ext import train
from foundry_ext.checkpoint.export import hf_folder, lora
from foundry_ext.checkpoint.export.weights import live_weights
from foundry_ext.checkpoint.live_run import model_assets
from foundry_ext.cli import main
from foundry_ext.errors import CheckpointError, ConfigError
from foundry_ext.models.lora import SETTINGS
from foundry_ext.parallel.ranks import Ranks
from tests.support import model_types
from tests.support.runs import tiny_config
from tests.support.tokenizers import tiny_tokenizer
from tests.support.wrappers import build, plain_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.arange(5, 21).view(2, 8)
BASES = {
    "t5": ("t5", {"num_layers": 1}),
    "tied t5": ("t5", {"num_layers": 1, "tie_word_embeddings": True}),
    "llama": ("llama", {}),
    "biased llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "gemma1": ("gemma1", {}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3", {}),
}
T5S = {"t5", "tied t5"}
FAMILIES = {"t5", "llama", "gemma3"}
# LoRA's settings, the bases on which they round-trip, and those on which they are refused.
CASES = [
    ({"lora_alpha": 5, "lora_dropout": 0.1, "use_rslora": True, "fan_in_fan_out": False}, set(BASES), set()),
    ({"rank_pattern": {"q": 3, "q_proj": 3}, "alpha_pattern": {"v": 1, "v_proj": 1}}, FAMILIES, set()),
    ({"target_modules": r".*\.(q|k)(_proj)?", "exclude_modules": ["k", "k_proj"]}, FAMILIES, set()),
    (
        {"target_modules": ["q_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
        {"llama"},
        set(),
    ),
    ({"use_dora": True}, FAMILIES, set()),
    *(({"init_lora_weights": each}, FAMILIES, set()) for each in ("pissa", "pissa_niter_1", "olora")),
    *(({"init_lora_weights": each}, {"llama"}, set()) for each in (False, "gaussian", "orthogonal", "OLoRA")),
    ({"bias": "all"}, {"t5", "biased llama"}, set()),
    ({"bias": "lora_only"}, {"t5", "biased llama"}, set()),
    ({"lora_bias": True}, {"biased llama"}, set()),
    ({"target_modules": ["lm_head"]}, set(BASES), set()),
    ({"target_modules": ["embed_tokens"]}, set(BASES) - T5S, set()),
    ({"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}, {"llama"}, set()),
    ({"target_modules": ["relative_attention_bias"]}, {"t5"}, set()),
    ({"modules_to_save": ["lm_head", "norm"]}, set(BASES), set()),
    ({"modules_to_save": ["embed_tokens"]}, set(BASES) - T5S, set()),
    ({"trainable_token_indices": [6, 7]}, set(BASES) - T5S, T5S),
    ({"trainable_token_indices": {"embed_tokens": [6]}}, {"llama"}, set()),
    ({"layer_replication": [[0, 2], [1, 2]]}, {"llama", "gemma2", "gemma3"}, {"t5"}),
    ({}, {"mixtral"}, set()),
    ({"target_modules": ["q_proj", "w2"]}, {"mixtral"}, set()),
    ({"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}, {"mixtral"}, set()),
    ({"target_modules": ["q", "shared"]}, set(), T5S),
    ({"modules_to_save": ["lm_haed"]}, set(), {"llama"}),
    ({"target_modules": ["q_proj", "k_porj"]}, set(), {"llama"}),
    ({"megatron_config": {"a": 1}, "megatron_core": "os"}, set(), {"llama"}),
    ({"use_qalora": False, "loftq_config": {}, "qalora_group_size": 16}, {"llama"}, set()),
    *(({each: True}, set(), {"llama"}) for each in ("use_qalora", "inference_mode", "ensure_weight_tying")),
    *(({f"{each}_config": {"a": 1}}, set(), {"llama"}) for each in ("loftq", "eva", "corda", "runtime")),
    *(({"init_lora_weights": each}, set(), {"llama"}) for each in ("loftq", "eva", "corda")),
]
# No plain model gives the logits of these.
ONLY_AS_ADAPTERS = [
    *(({"lora_bias": True}, base) for base in sorted(FAMILIES)),
    *(
        ({key: ["embed_tokens"]}, base)
        for key in ("modules_to_save", "target_modules")
        for base in sorted(T5S)
    ),
]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    for name, (architecture, settings) in BASES.items():
        plain_model(build(architecture, 5, overrides=settings), torch.float32).save_pretrained(root / name)
    model_types.saved_tiny("mixtral", root / "mixtral", vocab_size=384, output_router_logits=False)
    return root


def adapted(bases, base, settings, **options):
    options = {"pretrained_model_name_or_path": str(bases / base), **options}
    lora = {"r": 2, "target_modules": "all-linear", **settings}
    if base == "mixtral":
        return model_types.load(bases / base, peft_config=lora, tokenizer=tiny_tokenizer())
    return build(BASES[base][0], peft_config=lora, **options)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS, labels=TOKENS, use_cache=False).logits


def assert_loads_as(trained, adapter, merged, is_t5):
    auto = AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM
    whole, report = auto.from_pretrained(merged, output_loading_info=True, attn_implementation="eager")
    assert not any(report.values()), report
    with_adapter = peft.AutoPeftModelForSeq2SeqLM if is_t5 else peft.AutoPeftModelForCausalLM
    for model in (whole, with_adapter.from_pretrained(adapter, attn_implementation="eager")):
        torch.testing.assert_close(logits(model), trained, rtol=2e-4, atol=2e-4)


def pretend_to_train(wrapper):
    """The new logits, and the run's config."""
    before = logits(wrapper.model)
    for parameter in wrapper.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape) * parameter.requires_grad
    trained, run = logits(wrapper.model), {"model": wrapper.options.model_dump()}
    assert not torch.allclose(trained, before, atol=0.01)
    return trained, run


def write(out, wrapper, run, merge_lora):
    assets = model_assets(wrapper)
    with live_weights(wrapper, Ranks()) as weights:
        if merge_lora:
            weights, is_untied = lora.merged_weights(weights, assets)
            del assets["adapter_config.json"]
            if is_untied:
                weights, assets = hf_folder._untied(weights, assets)
        hf_folder._write(out, weights, assets, run, {})


def assert_round_trips(wrapper, folder):
    trained, run = pretend_to_train(wrapper)
    for name in ("adapter", "merged"):
        write(folder / name, wrapper, run, merge_lora=name == "merged")
    assert_loads_as(trained, folder / "adapter", folder / "merged", wrapper.config.is_encoder_decoder)


@pytest.mark.parametrize(
    ("settings", "base"), [(c[0], base) for c in CASES for base in sorted(c[1])], ids=str
)
def test_an_accepted_setting_round_trips(bases, settings, base, tmp_path):
    assert_round_trips(adapted(bases, base, settings), tmp_path)
    changes_base = settings.get("init_lora_weights") == "pissa_niter_1" or "layer_replication" in settings
    assert (tmp_path / "adapter/base").exists() == changes_base


@pytest.mark.parametrize(
    ("settings", "base"), [(c[0], base) for c in CASES for base in sorted(c[2])], ids=str
)
def test_the_other_settings_are_refused_before_training(bases, settings, base):
    with pytest.raises(ConfigError, match=r"model\.peft_config"):
        adapted(bases, base, settings)


@pytest.mark.parametrize(("settings", "base"), ONLY_AS_ADAPTERS, ids=str)
def test_what_cannot_be_merged_says_so_before_training_and_is_whole_as_an_adapter(
    bases, settings, base, tmp_path
):
    with pytest.warns(UserWarning, match="only as an adapter"):
        wrapper = adapted(bases, base, settings)
    trained, run = pretend_to_train(wrapper)
    write(tmp_path / "adapter", wrapper, run, merge_lora=False)
    with pytest.raises(CheckpointError, match="can't be merged"):
        write(tmp_path / "merged", wrapper, run, merge_lora=True)
    auto = peft.AutoPeftModelForSeq2SeqLM if base in T5S else peft.AutoPeftModelForCausalLM
    loaded = auto.from_pretrained(tmp_path / "adapter", attn_implementation="eager")
    torch.testing.assert_close(logits(loaded), trained, rtol=2e-4, atol=2e-4)


def test_the_cases_cover_every_setting():
    descriptive = {
        "r",
        "peft_version",
        "task_type",
        "peft_type",
        "auto_mapping",
        "base_model_name_or_path",
        "revision",
    }
    tried = {key for settings, *_ in CASES for key in settings}
    assert set(SETTINGS) - descriptive <= tried


@pytest.mark.parametrize(
    ("base", "settings", "options", "has_own_base"),
    [
        ("llama", {}, {"overrides": {"rope_theta": 9.0}}, True),
        ("llama", {"layer_replication": [[0, 2], [1, 2]]}, {"overrides": {"rope_theta": 9.0}}, True),
        ("llama", {}, {"overrides": {"attention_dropout": 0.1, "use_cache": False}}, False),
        ("gemma2", {"init_lora_weights": "pissa"}, {"overrides": {"sliding_window": 2}}, True),
        ("t5", {}, {"pretrained": False}, True),
        ("llama", {"trainable_token_indices": [6]}, {"pretrained": False}, True),
        *(
            (base, {}, {"allow_embedding_resizing": True}, base == "t5")
            for base in ("t5", "llama", "biased llama")
        ),
    ],
    ids=str,
)
def test_a_changed_base_round_trips(bases, base, settings, options, has_own_base, tmp_path):
    tokenizer = tiny_tokenizer()
    if "allow_embedding_resizing" in options:
        tokenizer.add_tokens([f"new{number}" for number in range(30)])
    assert_round_trips(adapted(bases, base, settings, tokenizer=tokenizer, **options), tmp_path)
    assert (tmp_path / "adapter/base").exists() == has_own_base


@pytest.mark.slow
def test_trained_tokens_survive_a_run_and_its_exports(tmp_path):
    lora = {"r": 2, "target_modules": ["q_proj"], "trainable_token_indices": list(range(3, 259))}
    config = tiny_config("llama", tmp_path, model__peft_config=lora, optimizer__lr=0.05, max_duration="2ba")
    trained = logits(train(config).state.model.model)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge-lora"]) == 0
    assert_loads_as(trained, tmp_path / "run/hf", tmp_path / "merged", is_t5=False)
    assert json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"]
