"""Files as transformers 5 saves them. Each is a model of ours, respelled with the keys that 5.27 writes."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foundry_ext import BaseModelArgs
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.errors import ConfigError
from foundry_ext.training.built_ins import build_tokenizer
from tests.support import model_types
from tests.support.checkpoints import save_step
from tests.support.tokenizers import tiny_tokenizer
from tests.support.wrappers import build, make_batch, plain_model, plain_terms

FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL = "original_max_position_embeddings"
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
GONE_IN_5 = (
    "rope_theta rope_scaling rope_local_base_freq sliding_window_pattern torch_dtype hidden_activation"
)


def saved_by_5(folder, architecture, meaning=None, **keys):
    """Returns the plain model with the settings in `meaning`, which the folder spells as `keys`."""
    plain = plain_model(build(architecture, overrides=meaning), torch.float32).eval()
    plain.save_pretrained(folder)
    fields = json.loads((folder / "config.json").read_text())
    fields = {key: value for key, value in fields.items() if key not in GONE_IN_5.split()}
    fields |= {"transformers_version": "5.23.0", "dtype": "float32", **keys}
    (folder / "config.json").write_text(json.dumps(fields))
    return plain


def load(folder, architecture, **options):
    return build(architecture, pretrained_model_name_or_path=str(folder), **options).eval()


def assert_same_loss(wrapper, plain):
    batch = make_batch(wrapper)
    torch.testing.assert_close(wrapper(batch).loss, plain_terms(plain, batch, 0)[0], rtol=1e-5, atol=0)


def rope(theta, **settings):
    return {"rope_theta": theta, "rope_type": "default", **settings}


@pytest.mark.parametrize(
    ("architecture", "meaning", "keys"),
    [
        ("llama", {"rope_theta": 50.0}, {"rope_parameters": rope(50.0), "is_llama_config": True}),
        ("llama", {"rope_theta": 50.0, "rope_scaling": LLAMA_3}, {"rope_parameters": rope(50.0, **LLAMA_3)}),
        (
            "gemma1",
            {"rope_theta": 50.0},
            {"rope_parameters": rope(50.0), "use_bidirectional_attention": None},
        ),
        (
            "gemma2",
            {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 4}},
            {"rope_parameters": rope(50.0, rope_type="linear", factor=4.0), "layer_types": [SLIDING, FULL]},
        ),
        (
            "gemma3",
            {"rope_theta": 50.0, "rope_local_base_freq": 9, "rope_scaling": {"type": "linear", "factor": 4}},
            {
                "rope_parameters": {FULL: rope(50.0, rope_type="linear", factor=4.0), SLIDING: rope(9.0)},
                "layer_types": [SLIDING, FULL],
                "_sliding_window_pattern": 6,
            },
        ),
        ("gemma3", {}, {"layer_types": [SLIDING, FULL], "transformers_version": "4.55.0"}),
        ("t5", {}, {"scale_decoder_outputs": False, "tie_word_embeddings": True}),  # as FLAN-T5
        ("t5", {"tie_word_embeddings": True}, {"scale_decoder_outputs": True, "tie_word_embeddings": True}),
    ],
)
def test_renamed_keys_give_the_same_model(architecture, meaning, keys, tmp_path):
    plain = saved_by_5(tmp_path, architecture, meaning, **keys)
    wrapper = load(tmp_path, architecture)
    assert_same_loss(wrapper, plain)
    assert not {"dtype", "rope_parameters", "layer_types", "scale_decoder_outputs"} & set(
        wrapper.config.to_dict()
    )


def test_a_t5_whose_head_is_tied_and_unscaled(tmp_path):
    plain = saved_by_5(tmp_path, "t5", scale_decoder_outputs=False, tie_word_embeddings=True)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    plain.lm_head.weight = plain.shared.weight
    wrapper = load(tmp_path, "t5")
    assert_same_loss(wrapper, plain)
    wrapper.model.save_pretrained(tmp_path / "again")
    assert_same_loss(wrapper, AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "again"))


def test_yarn_keeps_its_factor_in_both_directions(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    saved_by_5(tmp_path, "llama", rope_parameters=rope(50.0, **yarn), max_position_embeddings=64)
    config = load(tmp_path, "llama").config
    assert ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")[1] == pytest.approx(1 + 0.1 * torch.tensor(4.0).log())
    trained = {
        "max_position_embeddings": 64,
        "rope_scaling": yarn,
    }  # which our release runs with a factor of 2
    assert exported_config(tmp_path, trained)["rope_scaling"]["factor"] == 2


def exported_config(folder, config):
    assets = {"config.json": json.dumps(config).encode()}
    out = export(save_step(folder / "saves", 1, model={"w": torch.ones(2)}, assets=assets), folder / "out")
    return json.loads((out / "config.json").read_text())


def test_stale_keys_neither_win_nor_survive(tmp_path):
    stale = {"rope_parameters": rope(9.0), "dtype": "bfloat16", "transformers_version": "4.51.3"}
    plain = saved_by_5(tmp_path, "llama", {"rope_theta": 50.0}, rope_theta=50.0, **stale)
    assert_same_loss(load(tmp_path, "llama"), plain)
    expected = {"rope_theta": 50.0, "torch_dtype": "float32", "transformers_version": "4.51.3"}
    assert exported_config(tmp_path, {"rope_theta": 50.0, **stale}) == expected


@pytest.mark.parametrize(
    ("architecture", "keys", "setting"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("gemma2", {"layer_types": [FULL, FULL]}, "layer_types"),
        ("gemma3", {"rope_parameters": {FULL: rope(9.0), SLIDING: rope(9.0, rope_type="linear")}}, SLIDING),
        ("gemma2", {"rope_parameters": {FULL: rope(9.0), SLIDING: rope(5.0)}}, "differ"),
        ("llama", {"rope_parameters": rope(9.0, rope_type="proportional")}, "proportional"),
        ("llama", {"rope_parameters": rope(9.0, rope_type="yarn", factor=2.0, truncate=False)}, "truncate"),
        ("llama", {"rope_parameters": rope(9.0, partial_rotary_factor=0.5)}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": rope(9.0, rope_type="longrope", **{ORIGINAL: 8})}, ORIGINAL),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"hidden_act": "relu"}}}, "per_layer_config"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(architecture, keys, setting, tmp_path):
    saved_by_5(tmp_path, architecture, **keys)
    with pytest.raises(ConfigError, match=rf"saved by transformers 5\.23.*can't honour.*{setting}"):
        load(tmp_path, architecture)


def test_a_head_width_that_the_config_class_does_not_declare_is_honoured(tmp_path):
    folder = model_types.saved_tiny("qwen2", tmp_path, head_dim=16, decoder_vocab_size=None)
    plain, file = model_types.load_plain(folder), folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"transformers_version": "5.1.0"}))
    model_types.assert_same_objective(model_types.load(folder), plain)


def test_the_remedy_for_an_unknown_key_works(tmp_path):
    plain = saved_by_5(tmp_path, "llama", trained_by="someone")
    with pytest.raises(ConfigError, match=r"config_overrides\.trained_by: null"):
        load(tmp_path, "llama")
    assert_same_loss(load(tmp_path, "llama", overrides={"trained_by": None}), plain)


@pytest.mark.slow
def test_foundrys_own_model_gets_the_translated_settings(tmp_path):
    from foundry_ext.foundry.models import FoundryModel

    meaning = {"rope_theta": 50.0, "rope_scaling": LLAMA_3}
    plain = saved_by_5(tmp_path, "llama", meaning, rope_parameters=rope(50.0, **LLAMA_3))
    options = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(tmp_path)}
    model = FoundryModel.from_model_args(BaseModelArgs(options=options, tokenizer=tiny_tokenizer())).model
    assert torch.equal(model.model.rotary_emb.inv_freq, plain.model.rotary_emb.inv_freq)


def test_a_multimodal_gemma_3_with_the_newer_names(tmp_path):
    by_layer = {FULL: rope(50.0), SLIDING: rope(1e4)}
    plain = saved_by_5(
        tmp_path, "gemma3", {"rope_theta": 50.0}, rope_parameters=by_layer, layer_types=[SLIDING, FULL]
    )
    text = json.loads((tmp_path / "config.json").read_text())
    whole = {
        "model_type": "gemma3",
        "transformers_version": text.pop("transformers_version"),
        "text_config": text,
    }
    (tmp_path / "config.json").write_text(json.dumps(whole))
    weights = load_file(tmp_path / "model.safetensors")
    renamed = {key.replace("model.", "model.language_model.", 1): value for key, value in weights.items()}
    save_file(renamed | {"model.vision_tower.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    assert_same_loss(load(tmp_path, "gemma3"), plain)


@pytest.mark.parametrize("class_name", ["TokenizersBackend", "LlamaTokenizer", "T5Tokenizer"])
def test_a_tokenizer_is_what_its_file_says_and_exports_so(class_name, tmp_path):
    source, text = tiny_tokenizer(sentinels=False), "tide clock<end>"
    source.add_special_tokens({"additional_special_tokens": ["<end>"]})
    source.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    source.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {
        "backend": "tokenizers",
        "image_token": "<unk>",
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "tokenizer_class": class_name,
    }
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({**settings, "extra_special_tokens": ["<end>"]})
    )
    loaded = build_tokenizer({"name": str(tmp_path)})
    loaded.save_pretrained(tmp_path / "again")
    for tokenizer in (loaded, AutoTokenizer.from_pretrained(tmp_path / "again")):
        ids = source.backend_tokenizer.encode(text).ids
        assert tokenizer(text) == {"input_ids": ids, "attention_mask": [1] * len(ids)}
        assert tokenizer.image_token_id == 2
        assert (len(tokenizer), tokenizer.additional_special_tokens) == (len(source), ["<end>"])
