import copy
import inspect

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from foundry_ext import ComposerHFGemma, ComposerHFLlama, ComposerHFT5, get_train_spec
from foundry_ext.config.model import ModelOptions
from foundry_ext.errors import ConfigError
from tests.support.tokenizers import tiny_tokenizer
from tests.support.wrappers import (
    ARCHITECTURES,
    LORA,
    ONE_PER_FAMILY,
    assert_same_weights,
    assert_tensors_close,
    build,
    gradients,
    make_batch,
    plain_model,
    plain_terms,
)

CONTRACT = {
    "z_loss": ({"z_loss": 0.1}, lambda wrapper, outputs: outputs.z_loss > 0),
    "no z_loss": ({}, lambda wrapper, outputs: outputs.z_loss == 0),
    "flash_attn": (
        {"flash_attn": "disabled"},
        lambda wrapper, _: wrapper.config._attn_implementation == "eager",
    ),
    "attn_implementation": (
        {"attn_implementation": "eager"},
        lambda wrapper, _: wrapper.config._attn_implementation == "eager",
    ),
    "master_weights_dtype": (
        {"master_weights_dtype": "bf16"},
        lambda wrapper, _: {parameter.dtype for parameter in wrapper.parameters()} == {torch.bfloat16},
    ),
    "peft_config": (
        {"peft_config": LORA},
        lambda wrapper, _: all(
            ("lora_" in name) == p.requires_grad for name, p in wrapper.named_parameters()
        ),
    ),
    "should_save_peft_only": (
        {"peft_config": LORA, "should_save_peft_only": False},
        lambda wrapper, _: any("base_layer" in name for name in wrapper.state_dict()),
    ),
    "use_train_metrics": (
        {"use_train_metrics": False},
        lambda wrapper, _: not wrapper.get_metrics(is_train=True),
    ),
    "additional metrics": (
        {"additional_train_metrics": ["lm_accuracy"], "additional_eval_metrics": ["mc_accuracy"]},
        lambda wrapper, _: (
            "InContextLearningLMAccuracy" in wrapper.get_metrics(is_train=True)
            and "InContextLearningMultipleChoiceAccuracy" in wrapper.get_metrics(is_train=False)
        ),
    ),
}


@pytest.mark.parametrize("init_device", ["cpu", "meta", "mixed"])
@pytest.mark.parametrize("option", CONTRACT)
@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_each_option_takes_effect_in_each_family(architecture, option, init_device):
    options, holds = CONTRACT[option]
    wrapper = build(architecture, init_device=init_device, **options).to("cpu")
    outputs = wrapper(make_batch(wrapper))
    outputs.loss.backward()
    assert holds(wrapper, outputs)
    assert all(gradient.isfinite().all() for gradient in gradients(wrapper).values())


def test_every_option_of_foundrys_wrappers_is_accepted():
    from llmfoundry.models.hf import hf_causal_lm, hf_t5

    for stock in (hf_t5.ComposerHFT5, hf_causal_lm.ComposerHFCausalLM):
        names = set(inspect.signature(stock.__init__).parameters) - {"self", "tokenizer", "args", "kwargs"}
        assert names <= set(ModelOptions.model_fields)


@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_use_flash_attention_2_without_a_gpu_warns_and_falls_back(architecture):
    with pytest.warns(UserWarning, match="fa2 is not available"):
        wrapper = build(architecture, use_flash_attention_2=True)
    assert wrapper(make_batch(wrapper)).loss.isfinite()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z_los": 1}, "Did you mean 'z_loss'"),
        ({"flash_attn": "flash"}, "not an attention backend"),
        ({"flash_attn": "sdpa", "use_flash_attention_2": True}, "different backends"),
        ({"init_device": "gpu"}, "init_device"),
        ({"load_in_8bit": True}, "can't be trained"),
        ({"pretrained": True}, "a flavor is a size"),
        ({"flavor": "3.1-7b"}, "Did you mean '3.1-70b'"),
        ({"flavor": None}, "needs a flavor"),
        ({"flavor": None, "pretrained_model_name_or_path": "/no/such/folder"}, "Can't open the model"),
        ({"peft_config": {"rank": 4}}, "peft_config.rank"),
        ({"peft_config": {"task_type": "SEQ_2_SEQ_LM"}}, "must be CAUSAL_LM"),
        ({"peft_config": {"target_modules": ["nothing"]}}, "this model has no 'nothing'"),
        ({"peft_config": {"use_dora": True}, "init_device": "meta"}, "init_device: cpu"),
        ({"additional_eval_metrics": ["token_acuracy"]}, "Did you mean 'token_accuracy'"),
    ],
)
def test_a_bad_option_names_the_cause(options, message):
    with pytest.raises(ConfigError, match=message):
        ComposerHFLlama({"flavor": "debug", **options}, tiny_tokenizer())


@pytest.mark.parametrize(
    ("wrapper", "model_type", "remedy"),
    [
        (ComposerHFT5, "llama", "decoder-only.*hf_llama"),
        (ComposerHFT5, "gpt2", "hf_causal_lm"),
        (ComposerHFLlama, "t5", "encoder-decoder.*hf_t5"),
        (ComposerHFLlama, "gemma2", "hf_gemma"),
        (ComposerHFGemma, "llama", "hf_llama"),
    ],
)
def test_a_config_of_the_wrong_kind_names_the_right_wrapper(wrapper, model_type, remedy, tmp_path):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=remedy):
        wrapper(pretrained_model_name_or_path=str(tmp_path), pretrained=False)


@pytest.mark.parametrize("name", ["hf_t5", "hf_llama", "hf_gemma"])
def test_both_ways_of_building_agree_and_leave_the_config_alone(name):
    section = {
        "name": name,
        "flavor": "debug",
        "config_overrides": {"num_hidden_layers": 1},
        "peft_config": dict(LORA),
    }
    before, as_omegaconf, cls = copy.deepcopy(section), OmegaConf.create(section), get_train_spec(name).cls
    torch.manual_seed(0)
    from_section, from_keywords = (
        cls(as_omegaconf, tiny_tokenizer()),
        cls(tokenizer=tiny_tokenizer(), **section),
    )
    assert_same_weights(from_section.model.state_dict(), from_keywords.model.state_dict())
    assert section == before
    assert OmegaConf.to_container(as_omegaconf) == before


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_state_dict_keys_are_those_of_transformers(architecture):
    wrapper = build(architecture)
    assert wrapper.model.state_dict().keys() == plain_model(wrapper).state_dict().keys()
    modules = [module for _, module in wrapper.named_modules(remove_duplicate=False)]
    assert len([m for m in modules if isinstance(m, torch.nn.Embedding)]) == len(
        {m for m in modules if isinstance(m, torch.nn.Embedding)}
    )


@pytest.mark.parametrize("extra", [{}, {"modules_to_save": ["lm_head"]}, {"use_dora": True}])
@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
@pytest.mark.filterwarnings("ignore:.*whole logits")
def test_lora_gradients_match_plain_peft_and_a_saved_adapter_loads(architecture, extra, tmp_path):
    import peft

    untied = {"tie_word_embeddings": False}
    wrapper = build(architecture, overrides=untied, peft_config={**LORA, **extra}, z_loss=0.05)
    with torch.no_grad():
        for parameter in gradients(wrapper.model):
            wrapper.model.get_parameter(parameter).add_(
                0.1 * torch.randn(wrapper.model.get_parameter(parameter).shape)
            )
    wrapper.model.save_pretrained(tmp_path, save_embedding_layers=False)
    base = plain_model(build(architecture, overrides=untied), torch.float32)
    plain = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).double()
    batch = make_batch(wrapper)
    wrapper(batch).loss.backward()
    sum(plain_terms(plain, batch, 0.05)[:2]).backward()
    assert_tensors_close(gradients(wrapper.model), gradients(plain))

    init_device = "cpu" if "use_dora" in extra else "meta"
    loaded = build(
        architecture, overrides=untied, pretrained_lora_id_or_path=str(tmp_path), init_device=init_device
    )
    assert_same_weights(loaded.to("cpu").model.state_dict(), wrapper.model.state_dict())
    assert gradients(loaded).keys() == gradients(wrapper).keys()


PUBLISHED = {
    ("hf_t5", "v1_1-small"): 76_961_152,
    ("hf_t5", "v1_1-base"): 247_577_856,
    ("hf_t5", "v1_1-large"): 783_150_080,
    ("hf_t5", "v1_1-xl"): 2_849_757_184,
    ("hf_t5", "v1_1-xxl"): 11_135_332_352,
    ("hf_llama", "3.2-1b"): 1_235_814_400,
    ("hf_llama", "3.1-8b"): 8_030_261_248,
    ("hf_llama", "3.1-70b"): 70_553_706_496,
    ("hf_gemma", "1-2b"): 2_506_172_416,
    ("hf_gemma", "2-2b"): 2_614_341_888,
    ("hf_gemma", "3-1b"): 999_885_952,
    ("hf_gemma", "3-270m"): 268_098_176,
    ("hf_t5gemma", "1-2b-2b"): 5_596_853_760,
}


@pytest.mark.parametrize(("name", "flavor"), PUBLISHED)
def test_flavors_have_the_published_parameter_counts(name, flavor):
    spec = get_train_spec(name)
    args = copy.deepcopy(spec.config[flavor])
    args.update_from_config({"model": {"name": name, "flavor": flavor, "init_device": "meta"}}, None)
    wrapper = spec.cls.from_model_args(args)
    assert args.get_nparams_and_flops(wrapper, 128)[0] == PUBLISHED[name, flavor]
    assert wrapper.fuses_head


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_flops_agree_with_torchs_counter(architecture):
    wrapper = build(architecture, overrides={"num_decoder_layers": 3} if architecture == "t5" else {})
    plain, tokens = plain_model(wrapper, torch.float32), torch.ones(2, 96, dtype=torch.long)
    for labels in (tokens, tokens[:, : 20 if architecture == "t5" else 96].contiguous()):
        batch = {"input_ids": tokens, "labels": labels}
        with FlopCounterMode(display=False) as counter:
            plain(**batch, use_cache=False).loss.backward()
        assert wrapper.flops_per_batch(batch) == pytest.approx(counter.get_total_flops(), rel=0.02)
        if labels is tokens:
            per_token = get_train_spec("hf_t5").config["debug"].get_nparams_and_flops(wrapper, 96)[1]
            assert per_token * tokens.numel() == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_t5s_parts_are_counted_apart():
    wrapper = build("t5")
    plain, tokens = plain_model(wrapper, torch.float32), torch.ones(1, 96, dtype=torch.long)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        plain(input_ids=tokens, labels=tokens[:, :20].contiguous(), use_cache=False)
    forward = {name: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}
    cross = sum(count for name, count in forward.items() if name.endswith("EncDecAttention"))
    encoder, decoder, head = (
        forward[f"T5ForConditionalGeneration.{n}"] for n in ("encoder", "decoder", "lm_head")
    )
    expected = {"encoder": encoder, "decoder": decoder - cross, "cross_attention": cross, "head": head}
    assert wrapper.flops_by_part(96, 20) == {part: 3 * count for part, count in expected.items()}
