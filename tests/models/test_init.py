import copy

import pytest
import torch
from composer.utils import dist
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from foundry_ext import ComposerHFLlama
from foundry_ext.errors import ConfigError
from tests.support.processes import run_ranks
from tests.support.tokenizers import tiny_tokenizer
from tests.support.wrappers import (
    ARCHITECTURES,
    LORA,
    ONE_PER_FAMILY,
    assert_same_weights,
    build,
    make_batch,
    plain_model,
)


def everything(model):
    return {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers())}


@pytest.fixture
def fresh_storage_is_nan():
    """torch then fills whatever `empty` returns, so that a tensor nobody wrote shows."""
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("lora", [None, LORA])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_init_device_gives_the_same_weights(architecture, tied, lora, fresh_storage_is_nan):
    options = {"overrides": {"tie_word_embeddings": tied}, "peft_config": lora}
    on_cpu = build(architecture, **options)
    assert all(tensor.isfinite().all() for tensor in everything(on_cpu).values())
    on_meta = build(architecture, init_device="meta", **options)
    assert all(parameter.is_meta for parameter in on_meta.parameters())
    for other in (on_meta.to("cpu"), build(architecture, init_device="mixed", **options)):
        assert_same_weights(everything(other), everything(on_cpu))
        assert len(list(other.parameters())) == len(list(on_cpu.parameters()))  # the ties hold


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_stock_fsdp1s_init_function_fills_every_parameter(architecture):
    wrapper = build(architecture, init_device="meta")
    for module in wrapper.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.full(parameter.shape, torch.nan)))
    wrapper.model.apply(wrapper.model.param_init_fn)
    assert_same_weights(everything(wrapper), everything(build(architecture)))
    assert wrapper.model.fsdp_wrap_fn(wrapper.block_lists()[0][0])
    assert not wrapper.model.fsdp_wrap_fn(wrapper.model.lm_head)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_first_values_are_distributed_as_in_transformers(architecture):
    wrapper = build(architecture, init_device="meta", overrides={"tie_word_embeddings": True}).to("cpu")
    auto = AutoModelForSeq2SeqLM if wrapper.config.is_encoder_decoder else AutoModelForCausalLM
    plain = auto.from_config(copy.deepcopy(wrapper.config), attn_implementation="eager")
    for name, expected in plain.named_parameters():
        actual = wrapper.model.get_parameter(name)
        if expected.ndim == 1:
            assert torch.equal(actual, expected), name
        else:
            assert actual.std().item() == pytest.approx(expected.std().item(), rel=0.3), name
    assert_same_weights(dict(wrapper.model.named_buffers()), dict(plain.named_buffers()))
    padding_row = wrapper.model.get_input_embeddings().weight[0]
    assert bool(padding_row.any()) == wrapper.config.is_encoder_decoder


def test_a_parameter_depends_on_the_seed_and_its_name_only():
    shallow, deep = (
        build("llama").state_dict(),
        build("llama", overrides={"num_hidden_layers": 3}).state_dict(),
    )
    assert_same_weights({name: deep[name] for name in shallow}, shallow)
    first, second = (f"model.model.layers.{index}.mlp.up_proj.weight" for index in (0, 1))
    assert not torch.equal(deep[first], deep[second])
    assert not torch.equal(build("llama", seed=1).state_dict()[first], shallow[first])


def test_a_padding_token_that_is_also_the_end_token_keeps_training():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    assert build("gemma2", tokenizer=tokenizer).model.get_input_embeddings().padding_idx is None


def test_meta_with_pretrained_weights_points_to_mixed():
    with pytest.raises(ConfigError, match="init_device: mixed"):
        ComposerHFLlama(pretrained_model_name_or_path="any", pretrained=True, init_device="meta")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder of weights for each family, as plain transformers saves them."""
    folders = {}
    for architecture in ONE_PER_FAMILY:
        folders[architecture] = str(tmp_path_factory.mktemp(architecture))
        plain = plain_model(build(architecture, seed=5), torch.float32)
        plain.generation_config.max_new_tokens = 7
        plain.save_pretrained(
            folders[architecture], max_shard_size="60KB", safe_serialization=architecture != "llama"
        )
    return folders


@pytest.mark.parametrize("init_device", ["cpu", "mixed"])
@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_pretrained_weights_load(published, architecture, init_device):
    loaded = build(
        architecture, pretrained_model_name_or_path=published[architecture], init_device=init_device
    )
    assert_same_weights(everything(loaded), everything(build(architecture, seed=5)))
    assert loaded.model.generation_config.max_new_tokens == 7


@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_pretrained_false_takes_only_the_config(published, architecture):
    fresh = build(architecture, pretrained_model_name_or_path=published[architecture], pretrained=False)
    assert_same_weights(everything(fresh), everything(build(architecture)))


@pytest.mark.parametrize(
    ("architecture", "overrides", "tensor"),
    [
        ("t5", {"d_ff": 96}, r"wi_0.weight of shape \(128, 64\)"),
        ("t5", {"tie_word_embeddings": True}, "its own lm_head.weight"),
        ("llama", {"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ("llama", {"tie_word_embeddings": False, "vocab_size": 400}, "embed_tokens.weight of shape"),
        ("gemma2", {"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
)
def test_an_override_that_does_not_fit_the_weights_names_the_tensor(
    published, architecture, overrides, tensor
):
    with pytest.raises(ConfigError, match=tensor):
        build(architecture, pretrained_model_name_or_path=published[architecture], overrides=overrides)


def test_dropping_pretrained_layers_is_reported(published):
    with pytest.warns(UserWarning, match="model.layers.1"):
        build("gemma2", pretrained_model_name_or_path=published["gemma2"], overrides={"num_hidden_layers": 1})


def test_the_text_model_of_a_multimodal_gemma_3_loads(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    source = build("gemma3", seed=5)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=source.config.to_dict(), vision_config=vision)
    )
    whole.model.language_model.load_state_dict(source.model.model.state_dict())
    whole.save_pretrained(tmp_path)
    loaded = build("gemma3", pretrained_model_name_or_path=str(tmp_path))
    assert_same_weights(everything(loaded), everything(source))


def receive_from_the_reader(published):
    dist.initialize_dist("cpu")
    results = {}
    for architecture, folder in published.items():
        # Only the reader can know these weights: the others are told not to look for any.
        wrapper = build(
            architecture,
            pretrained_model_name_or_path=folder,
            init_device="mixed",
            pretrained=dist.get_global_rank() == 0,
        )
        started_on_meta = all(parameter.is_meta for parameter in wrapper.parameters())
        results[architecture] = (started_on_meta, wrapper.to("cpu").state_dict())
    return results


@pytest.mark.slow
def test_under_mixed_one_rank_reads_and_the_others_receive(published):
    for rank, results in enumerate(run_ranks(receive_from_the_reader, 2, published)):
        for architecture, (started_on_meta, weights) in results.items():
            assert started_on_meta == (rank == 1)
            assert_same_weights(weights, build(architecture, seed=5).state_dict())


@pytest.mark.parametrize("pretrained", [True, False])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_adapting_the_vocabulary_grows_both_tables_and_keeps_their_rows(
    architecture, tied, pretrained, tmp_path
):
    size = {"vocab_size": 259, "tie_word_embeddings": tied}
    before = build(architecture, tokenizer=tiny_tokenizer(sentinels=False), overrides=size)
    plain_model(before, torch.float32).save_pretrained(tmp_path)
    tokenizer = tiny_tokenizer(sentinels=False)
    options = {"pretrained_model_name_or_path": str(tmp_path), "pretrained": pretrained}
    for _ in range(2):
        after = build(architecture, tokenizer=tokenizer, adapt_vocab_for_denoising=True, **options)
        assert len(tokenizer) == after.config.vocab_size == 359
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(wrapper.model, table)().weight for wrapper in (before, after))
        assert len(new.unique(dim=0)) == 359
        assert torch.equal(new[:259], old)
    batch = make_batch(after)
    batch["input_ids"][0, 0] = batch["labels"][0, 1] = tokenizer.convert_tokens_to_ids("<extra_id_99>")
    assert after(batch).loss.isfinite()


def test_a_tokenizer_larger_than_the_model_is_refused_unless_resizing_is_allowed():
    with pytest.raises(ConfigError, match="allow_embedding_resizing"):
        build("llama", overrides={"vocab_size": 300})
    assert (
        build("llama", overrides={"vocab_size": 300}, allow_embedding_resizing=True).config.vocab_size == 359
    )
