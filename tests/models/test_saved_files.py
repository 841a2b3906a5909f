"""Files as transformers 4 and 5 save them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from foundry_ext import ComposerHFT5
from foundry_ext.data.tokenizer_saving import save_tokenizer
from foundry_ext.errors import ConfigError
from foundry_ext.training.built_ins import build_tokenizer
from tests.support import model_types
from tests.support.tokenizers import tiny_tokenizer
from tests.support.wrappers import LORA, build, make_batch, plain_model, plain_terms

FROM_4, FROM_5 = {"transformers_version": "4.51.3"}, {"transformers_version": "5.23.0"}
TINY_T5 = {"vocab_size": 384, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}


def rewrite_config(folder, without=(), **keys):
    fields = json.loads((folder / "config.json").read_text())
    fields = {key: value for key, value in fields.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(fields | keys))


def load(folder, architecture, **options):
    return build(architecture, pretrained_model_name_or_path=str(folder), **options).eval()


def assert_same_loss(wrapper, plain):
    batch = make_batch(wrapper)
    torch.testing.assert_close(wrapper(batch).loss, plain_terms(plain, batch, 0)[0], rtol=1e-5, atol=0)


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def saved_t5(folder, model_type, has_head, is_scaled):
    config = AutoConfig.for_model(model_type, **TINY_T5, decoder_start_token_id=0)
    config.scale_decoder_outputs = is_scaled
    plain = AutoModelForSeq2SeqLM.from_config(config).eval()
    if has_head:
        plain.lm_head.weight = torch.nn.Parameter(torch.randn(384, 16))
    plain.save_pretrained(folder)
    return plain


@pytest.mark.parametrize(
    ("model_type", "has_head", "is_scaled", "keys"),
    [
        ("t5", False, True, FROM_4),
        ("t5", True, False, FROM_4 | {"tie_word_embeddings": False}),
        ("t5", False, True, FROM_5 | {"tie_word_embeddings": True, "scale_decoder_outputs": True}),
        ("t5", True, False, FROM_5 | {"tie_word_embeddings": True, "scale_decoder_outputs": False}),
        ("t5", False, False, FROM_5 | {"tie_word_embeddings": True, "scale_decoder_outputs": False}),
        ("mt5", True, False, FROM_4 | {"tie_word_embeddings": False}),
        ("mt5", True, False, FROM_5 | {"tie_word_embeddings": True}),
        ("mt5", False, False, FROM_5 | {"tie_word_embeddings": True}),
        ("umt5", True, False, FROM_4 | {"tie_word_embeddings": False}),
        ("umt5", False, True, FROM_4 | {"tie_word_embeddings": True}),
    ],
)
def test_a_t5_computes_what_its_files_mean(model_type, has_head, is_scaled, keys, tmp_path):
    plain = saved_t5(tmp_path, model_type, has_head, is_scaled)
    rewrite_config(tmp_path, without=("tie_word_embeddings", "scale_decoder_outputs"), **keys)
    wrapper = load(tmp_path, "t5", overrides={"dropout_rate": 0})
    assert is_tied(wrapper.model) == is_scaled
    assert_same_loss(wrapper, plain)
    wrapper.model.save_pretrained(tmp_path / "again")
    assert_same_loss(wrapper, AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "again"))


def test_a_t5_that_lacks_its_untied_head_and_a_scaled_mt5_are_refused(tmp_path):
    saved_t5(tmp_path, "mt5", has_head=False, is_scaled=False)
    rewrite_config(tmp_path, ["scale_decoder_outputs"], tie_word_embeddings=False, **FROM_4)
    with pytest.raises(ConfigError, match=r"has no tensor lm_head\.weight"):
        load(tmp_path, "t5")
    rewrite_config(tmp_path, tie_word_embeddings=True)
    with pytest.raises(ConfigError, match="mT5 with a tied head"):
        load(tmp_path, "t5")


def test_an_untied_t5_stays_untied(tmp_path):
    plain = saved_t5(tmp_path, "t5", has_head=True, is_scaled=False)
    larger = tiny_tokenizer()
    larger.add_tokens([f"<new_{index}>" for index in range(40)])
    growing = {"tokenizer": larger, "allow_embedding_resizing": True}
    wrappers = [
        load(tmp_path, "t5", **growing),
        ComposerHFT5(AutoModelForSeq2SeqLM.from_pretrained(tmp_path), **growing),
    ]
    merged = load(tmp_path, "t5", peft_config=LORA).model.merge_and_unload()
    for model in (*(wrapper.model for wrapper in wrappers), merged):
        model.tie_weights()
        assert torch.equal(model.lm_head.weight[:384], plain.lm_head.weight)
        assert model.encoder.embed_tokens.weight is model.decoder.embed_tokens.weight is model.shared.weight


def test_a_multimodal_gemma_3_with_the_newer_names(tmp_path):
    plain = plain_model(build("gemma3"), torch.float32).eval()
    plain.save_pretrained(tmp_path)
    whole = {"model_type": "gemma3", "text_config": json.loads((tmp_path / "config.json").read_text())}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    weights = load_file(tmp_path / "model.safetensors")
    renamed = {key.replace("model.", "model.language_model.", 1): value for key, value in weights.items()}
    save_file(renamed | {"model.vision_tower.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    assert_same_loss(load(tmp_path, "gemma3"), plain)


def test_experts_that_are_stored_apart_load_in_their_order(tmp_path):
    folder = model_types.saved_tiny("qwen2_moe", tmp_path, num_experts=11)
    assert "model.layers.0.mlp.experts.10.up_proj.weight" in load_file(folder / "model.safetensors")
    wrapper = model_types.load(folder, init_device="mixed").to("cpu")
    model_types.assert_same_objective(wrapper, model_types.load_plain(folder))


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_name_a_file_outside_its_folder(absolute, tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "private.safetensors"
    build("llama").model.save_pretrained(folder)
    (folder / "model.safetensors").rename(outside)
    weight_map = dict.fromkeys(load_file(outside), str(outside) if absolute else "../private.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ConfigError, match="lies outside its folder"):
        load(folder, "llama")


def test_a_generation_config_cannot_be_a_link_to_another_file(tmp_path):
    build("llama").model.save_pretrained(folder := tmp_path / "model")
    (tmp_path / "private.json").write_text('{"note": "private"}')
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to(tmp_path / "private.json")
    with pytest.raises(ConfigError, match="outside its folder"):
        load(folder, "llama")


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
    save_tokenizer(loaded, tmp_path / "again")
    for tokenizer in (loaded, AutoTokenizer.from_pretrained(tmp_path / "again")):
        ids = source.backend_tokenizer.encode(text).ids
        assert tokenizer(text) == {"input_ids": ids, "attention_mask": [1] * len(ids)}
        assert tokenizer.image_token_id == 2
        assert (len(tokenizer), tokenizer.extra_special_tokens) == (len(source), ["<end>"])
