"""T5Gemma, its adaptation from a Gemma, packed pairs and Gemma 4, against plain transformers in float64."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from foundry_ext import ComposerHFGemma, ComposerHFT5Gemma, train
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.errors import ConfigError
from foundry_ext.models.description import describe
from tests.support import layouts
from tests.support.layouts import Case, build_wrapper, global_batch, plain_loss_sum, plain_twin
from tests.support.runs import step_metrics, tiny_config
from tests.support.tokenizers import tiny_tokenizer
from tests.support.wrappers import assert_tensors_close, gradients

GENERATIONS = ("t5gemma", "t5gemma2")


def assert_exact(case, batch):
    wrapper, plain = build_wrapper(case, "cpu"), plain_twin(case)
    loss = wrapper.loss(wrapper(batch), batch)["total"]
    loss.backward()
    total, count, _ = plain_loss_sum(plain, batch)
    (total / count).backward()
    assert loss.item() == pytest.approx(total.item() / count, abs=1e-5)
    expected = {name: gradient for name, gradient in gradients(plain).items() if gradient is not None}
    assert_tensors_close(gradients(wrapper.model), expected)


@pytest.mark.parametrize("family", [*GENERATIONS, "gemma4", "gemma4_experts"])
@pytest.mark.parametrize("rows", ["full", "padded", "packed"])
def test_loss_and_gradients_are_exact(family, rows):
    batch = global_batch(0, family in GENERATIONS, packed=rows == "packed")
    if rows == "full":
        batch["attention_mask"] = None
    assert_exact(Case(family, {}), batch)


@pytest.mark.parametrize("model_type", ["t5", "mt5", "umt5"])
def test_packed_pairs_give_t5_the_gradients_of_the_unpacked(model_type):
    assert_exact(Case("t5_v1_1", {}, sizes={"model_type": model_type}), global_batch(0, True, packed=True))


def test_packed_pairs_are_refused_where_they_would_mix():
    batch = global_batch(0, True, packed=True)
    with pytest.raises(ConfigError, match="flash_attn: auto"):
        build_wrapper(Case("t5gemma2", {}, {"flash_attn": "disabled"}), "cpu")(batch)
    del batch["decoder_sequence_id"]
    with pytest.raises(ConfigError, match="need both"):
        build_wrapper(Case("t5", {}), "cpu")(batch)


@pytest.mark.parametrize("family", GENERATIONS)
def test_what_is_kept_for_the_backward_pass_is_linear_in_the_length(family):
    wrapper = build_wrapper(Case(family, {}), "cpu")

    def largest_saved(length):
        sizes, tokens = [], torch.full((1, length), 5)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.numel()), lambda _: None
        ):
            wrapper.hidden_states({"input_ids": tokens, "labels": tokens})
        return max(sizes)

    assert largest_saved(400) <= 4 * largest_saved(100)


@pytest.mark.parametrize("family", [*GENERATIONS, "gemma4"])
def test_generation_is_that_of_transformers(family):
    case, tokens = Case(family, {}), torch.arange(3, 21).view(2, 9)
    settings = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 6, "do_sample": False}
    made = build_wrapper(case, "cpu").eval().generate(tokens, **settings)
    assert torch.equal(made, plain_twin(case).eval().generate(tokens, **settings))


@pytest.mark.parametrize("family", [*GENERATIONS, "gemma4"])
def test_flops_are_those_that_torch_counts(family):
    case, batch = Case(family, {}), global_batch(0, family in GENERATIONS)
    plain = plain_twin(case)
    with FlopCounterMode(display=False) as counter:
        plain(batch["input_ids"], labels=batch["labels"], use_cache=False).loss.backward()
    assert build_wrapper(case, "meta").flops_per_batch(batch) == counter.get_total_flops()


def test_overrides_reach_the_stacks():
    def config(**overrides):
        options = {"flavor": "debug", "init_device": "meta", "config_overrides": overrides}
        return ComposerHFT5Gemma(tokenizer=tiny_tokenizer(), **options).config

    changed = config(
        num_hidden_layers=4, sliding_window_pattern=2, encoder={"num_hidden_layers": 3}, dropout_rate=0.1
    )
    encoder, decoder = changed.encoder.text_config, changed.decoder
    assert [kind[0] for kind in encoder.layer_types + decoder.layer_types] == list("sfssfsf")
    assert encoder.dropout_rate == decoder.dropout_rate == 0.1
    assert encoder.vocab_size == decoder.vocab_size == 384
    assert decoder.bos_token_id == changed.decoder_start_token_id == 1  # EOS, for want of a BOS
    with pytest.raises(ConfigError, match="for both stacks"):
        config(decoder={"dropout_rate": 0.1})
    with pytest.raises(ConfigError, match="hidden_size"):
        config(hiden_size=8)
    with pytest.raises(ConfigError, match="pad token that differs"):
        config(pad_token_id=1)


def test_gemma_4s_wide_heads_follow_its_depth():
    kinds = ["sliding_attention", "full_attention"] * 2
    overrides = {"num_hidden_layers": 4, "layer_types": kinds, "num_kv_shared_layers": 2, "vocab_size": 384}
    wrapper = ComposerHFGemma(flavor="4-e2b", init_device="meta", config_overrides=overrides)
    assert [block.self_attn.head_dim for block in wrapper.block_lists()[0]] == [256, 512, 256, 512]
    assert wrapper.hf_model.model.embed_tokens_per_layer.num_embeddings == 384
    assert "pipeline" in describe(wrapper).split_refusals


def saved_model(folder, family, **sizes):
    """With a tokenizer that, like Gemma's, has no sentinels. No norm is left at its first value."""
    torch.manual_seed(0)
    settings = {**layouts.FAMILIES[family][1], "vocab_size": 259, "pad_token_id": 0, **sizes}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    for parameter in model.parameters():
        parameter.detach().normal_(std=0.2)
    model.save_pretrained(folder)
    tiny_tokenizer(sentinels=False).save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("is_tied", [True, False])
def test_with_its_encoder_masked_out_an_adapted_gemma_3_is_the_source(is_tied, tmp_path):
    source = saved_model(tmp_path / "hf", "gemma3", tie_word_embeddings=is_tied)
    wrapper = ComposerHFT5Gemma(adapt_from=str(tmp_path), init_device="mixed").to("cpu")
    tokens = torch.randint(3, 259, (2, 20))
    batch = {"input_ids": tokens, "attention_mask": torch.zeros_like(tokens), "decoder_input_ids": tokens}
    torch.testing.assert_close(wrapper(batch).logits, source(tokens).logits, atol=1e-5, rtol=1e-5)
    model = wrapper.hf_model.model
    torch.testing.assert_close(model.encoder.text_model.state_dict(), model.decoder.state_dict())


def test_an_adapted_gemma_2_has_self_attention_as_its_cross_attention(tmp_path):
    source = saved_model(tmp_path, "gemma2").model
    model = ComposerHFT5Gemma(adapt_from=str(tmp_path)).hf_model.model
    assert (model.decoder.config.attn_logit_softcapping, model.encoder.config.sliding_window) == (2.0, 8)
    theirs, encoder, decoder = source.layers[1], model.encoder.layers[1], model.decoder.layers[1]
    for original, copies in (
        (source.embed_tokens, (model.encoder.embed_tokens, model.decoder.embed_tokens)),
        (theirs.self_attn, (encoder.self_attn, decoder.self_attn, decoder.cross_attn)),
        (theirs.input_layernorm, (encoder.pre_self_attn_layernorm, decoder.pre_cross_attn_layernorm)),
        (
            theirs.post_attention_layernorm,
            (decoder.post_self_attn_layernorm, decoder.post_cross_attn_layernorm),
        ),
    ):
        for each in copies:
            torch.testing.assert_close(each.state_dict(), original.state_dict(), atol=0, rtol=0)


def test_other_families_are_not_adapted(tmp_path):
    saved_model(tmp_path, "llama")
    with pytest.raises(ConfigError, match="takes a Gemma 2 or a Gemma 3"):
        ComposerHFT5Gemma(adapt_from=str(tmp_path))


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_an_adapted_run_exports_its_model_and_sentinels(family, tmp_path):
    saved_model(source := tmp_path / "source", family, num_hidden_layers=2)
    config = tiny_config("t5", tmp_path, max_duration="2ba", tokenizer__name=str(source))
    config["model"] = {"name": "hf_t5gemma", "adapt_from": str(source), "adapt_vocab_for_denoising": True}
    config["optimizer"] = {"name": "muon", "lr": 1e-3}
    wrapper = train(config).state.model.eval()
    assert len(step_metrics(tmp_path / "run", "loss")) == 2

    folder = tmp_path / "run" / "hf"
    options = {"output_loading_info": True, "attn_implementation": "eager"}  # 5.17 drops soft-caps under SDPA
    plain, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, **options)
    assert not any(report.values())
    batch = transformers.AutoTokenizer.from_pretrained(folder)(["a<extra_id_0>b"], return_tensors="pt")
    batch = {"input_ids": batch["input_ids"], "labels": batch["input_ids"].flip(1)}
    assert batch["input_ids"][0, 1] == wrapper.tokenizer.sentinel_token_ids[0]
    torch.testing.assert_close(plain(**batch).logits, wrapper(batch).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", [None, {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}])
def test_a_published_vision_tower_is_not_trained_and_is_exported_whole(lora, tmp_path):
    fields = layouts.FAMILIES["t5gemma2"][1]
    torch.manual_seed(0)
    published = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(**fields))
    published.save_pretrained(tmp_path / "source")
    config = tiny_config("t5", tmp_path, max_duration="1ba", optimizer__weight_decay=1e-4)
    config["model"] = {"name": "hf_t5gemma", "pretrained_model_name_or_path": str(tmp_path / "source")}
    config["model"] |= {"allow_embedding_resizing": True, "peft_config": lora}
    state = train(config).state
    optimized = set(state.optimizers[0].state)
    assert optimized and optimized.isdisjoint(state.model.hf_model.vision_tower.parameters())

    exported = export(tmp_path / "run", tmp_path / "out", merge_lora=lora is not None)
    after = transformers.AutoModelForSeq2SeqLM.from_pretrained(exported).state_dict()
    before = {name: value for name, value in published.state_dict().items() if "embed_tokens" not in name}
    changed = [
        name for name in before if "lm_head" not in name and not torch.equal(before[name], after[name])
    ]
    assert changed and all("text_model" in name or "decoder" in name for name in changed)
