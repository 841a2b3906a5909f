import copy
import logging
import pickle

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from foundry_ext.attention.documents import attention_inputs
from foundry_ext.attention.select import (
    adapt_attention,
    configure_attn_implementation,
    print_attn_implementation,
)
from tests.support.attention import (
    DECODERS,
    assert_same_gradients,
    build_model,
    model_pair,
    random_tokens,
    summed_loss,
    tiny_hf_config,
)

# transformers takes softmax and norms in float32 even for a float64 model.
TOLERANCE = 5e-6
LENGTH = 14
SPANS = [(0, 14), (0, 6), (5, 14), (0, 0)]  # no padding, right, left, and nothing but padding


def padding_mask():
    return torch.tensor([[start <= i < stop for i in range(LENGTH)] for start, stop in SPANS]).long()


def logits_of(model, batch):
    return model(batch["input_ids"], use_cache=False, **attention_inputs(model, batch)).logits


@pytest.mark.parametrize("family", DECODERS)
def test_unpadded_loss_and_gradients_match_eager(family):
    plain, adapted = model_pair(family)
    batch, targets = {"input_ids": random_tokens(2, LENGTH)}, random_tokens(2, LENGTH, seed=1)
    losses = [summed_loss(logits_of(model, batch), targets) for model in (adapted, plain)]
    sum(losses).backward()
    torch.testing.assert_close(*losses, rtol=1e-7, atol=0)
    assert_same_gradients(adapted, plain, TOLERANCE)


@pytest.mark.parametrize("family", DECODERS)
def test_padded_rows_match_the_same_rows_unpadded(family):
    plain, adapted = model_pair(family)
    tokens, targets, mask = random_tokens(4, LENGTH), random_tokens(4, LENGTH, seed=1), padding_mask()
    logits = logits_of(adapted, {"input_ids": tokens, "attention_mask": mask})
    assert logits.isfinite().all()
    loss = summed_loss(logits, targets.masked_fill(mask == 0, -100))
    expected = sum(
        summed_loss(
            plain(tokens[row, None, a:b], position_ids=torch.arange(a, b)[None]).logits, targets[row, a:b]
        )
        for row, (a, b) in enumerate(SPANS[:3])
    )
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected, rtol=1e-7, atol=0)
    assert_same_gradients(adapted, plain, TOLERANCE)


@pytest.mark.parametrize("change", [{"attn_logit_softcapping": None}, {"sliding_window": LENGTH}])
def test_the_cap_and_the_window_matter_in_these_tests(change):
    batch = {"input_ids": random_tokens(2, LENGTH)}
    usual, changed = model_pair("gemma2")[1], model_pair("gemma2", **change)[1]
    assert (logits_of(usual, batch) - logits_of(changed, batch)).abs().max() > 0.1


def test_explicit_sdpa_really_drops_the_cap():
    with pytest.warns(UserWarning, match="soft-cap"):
        _, adapted = model_pair("gemma2", "sdpa")
    uncapped, _ = model_pair("gemma2", attn_logit_softcapping=None)
    batch = {"input_ids": random_tokens(2, LENGTH)}
    torch.testing.assert_close(logits_of(adapted, batch), logits_of(uncapped, batch), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "flash_attn"), [("llama", "eager"), ("gemma2", "eager"), ("t5", "eager"), ("llama", "sdpa")]
)
def test_a_backend_of_transformers_that_is_asked_for_stays_its_own_code(family, flash_attn):
    plain, adapted = model_pair(family, flash_attn)
    for ours, theirs in zip(adapted.modules(), plain.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert vars(ours).keys() == vars(theirs).keys()
        assert not ours._forward_pre_hooks
        assert not hasattr(ours, "config") or ours.config._attn_implementation == flash_attn


@pytest.mark.parametrize(
    ("family", "flash_attn", "operator", "reported"),
    [
        ("llama", "auto", "foundry_ext::cpu_attention", "blockwise"),
        ("gemma2", "auto", "foundry_ext::cpu_attention", "blockwise"),
        ("llama", "sdpa", "aten::scaled_dot_product_attention", "sdpa"),
        ("llama", "disabled", "aten::softmax", "eager"),
    ],
)
def test_the_reported_backend_is_the_one_that_runs(family, flash_attn, operator, reported, caplog):
    _, model = model_pair(family, flash_attn)
    with torch.autograd.profiler.profile() as profile:
        logits_of(model, {"input_ids": random_tokens(1, LENGTH)})
    assert operator in {event.name for event in profile.function_events}
    with caplog.at_level(logging.INFO, "foundry_ext"):
        print_attn_implementation(model.config)
    assert f"Attention backend: {reported} " in caplog.text


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("llama", {"is_causal": False}),
        ("llama", {"sliding_window": 3}),  # a key that Llama doesn't read
    ],
)
def test_the_mask_is_the_one_that_transformers_asks_for(family, changes):
    plain, adapted = model_pair(family, **changes)
    tokens, mask = random_tokens(2, LENGTH), (torch.arange(LENGTH) < torch.tensor([[LENGTH], [12]])).long()
    ours = logits_of(adapted, {"input_ids": tokens, "attention_mask": mask})
    theirs = plain(tokens, attention_mask=mask).logits
    torch.testing.assert_close(ours[mask == 1], theirs[mask == 1], rtol=0, atol=2e-5)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral", "t5", "umt5"])
def test_no_tensor_has_a_value_for_every_score(family):
    length, shapes = 300, set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            shapes.update(each.shape for each in tree_leaves(result) if isinstance(each, torch.Tensor))
            return result

    _, model = model_pair(family)
    tokens = random_tokens(2, length)
    inputs = {"attention_mask": (tokens > 5).long()}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with Watch():
        model(tokens, use_cache=False, **inputs).logits.sum().backward()
    assert max(shape.count(length) for shape in shapes) == 1


@pytest.mark.parametrize("family", DECODERS)
def test_generation_with_a_cache_matches_eager(family):
    plain, adapted = (model.eval() for model in model_pair(family, dtype=torch.float32))
    mask = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])
    options = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    for rows in (1, 2):
        ours, theirs = (
            model.generate(random_tokens(rows, 4), attention_mask=mask[:rows], **options).logits
            for model in (adapted, plain)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_attention_weights_can_still_be_asked_for(family):
    ours, theirs = (
        model(random_tokens(2, LENGTH), output_attentions=True, use_cache=False).attentions
        for model in reversed(model_pair(family))
    )
    torch.testing.assert_close(ours, theirs)


def test_a_model_built_from_the_configured_config_is_exact_without_adapting():
    plain, _ = model_pair("gemma2")
    config = tiny_hf_config("gemma2")
    configure_attn_implementation(config, {"flash_attn": "auto"}, is_trainable=True)
    model = build_model(config).double()
    model.load_state_dict(plain.state_dict())
    tokens = random_tokens(2, LENGTH)
    torch.testing.assert_close(model(tokens).logits, plain(tokens).logits, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_a_saved_model_loads_in_plain_transformers(family, tmp_path):
    plain, adapted = model_pair(family, dtype=torch.float32)
    adapted.save_pretrained(tmp_path / "ours")
    plain.save_pretrained(tmp_path / "theirs")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "theirs" / name).read_bytes()
    assert transformers.AutoConfig.from_pretrained(tmp_path / "ours")._attn_implementation is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_an_adapted_model_can_be_copied_and_adapted_again(clone):
    plain, adapted = model_pair("gemma3_text")
    adapted = clone(adapted)
    adapt_attention(adapted)
    batch = {"input_ids": random_tokens(2, LENGTH)}
    torch.testing.assert_close(logits_of(adapted, batch), logits_of(plain, batch), rtol=0, atol=2e-5)
