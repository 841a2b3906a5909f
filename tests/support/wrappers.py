"""Tiny wrappers of every architecture, batches for them, and the same models in plain transformers."""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from foundry_ext import ComposerHFGemma, ComposerHFLlama, ComposerHFT5
from foundry_ext.models.configs import T5_TYPES
from tests.support.tokenizers import tiny_tokenizer

_DECODER = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # large enough for the caps below to matter
}
_CAPS = {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 8}
ARCHITECTURES = {
    "t5": (ComposerHFT5, "debug", {}),
    "llama": (ComposerHFLlama, "debug", _DECODER),
    "gemma1": (ComposerHFGemma, "1-2b", {**_DECODER, "head_dim": 8}),
    "gemma2": (ComposerHFGemma, "2-2b", {**_DECODER, **_CAPS, "head_dim": 8, "sliding_window": 5}),
    "gemma3": (
        ComposerHFGemma,
        "3-1b",
        {
            **_DECODER,
            "head_dim": 8,
            "sliding_window": 5,
            "sliding_window_pattern": 2,
            "final_logit_softcapping": 1.5,
        },
    ),
}
ONE_PER_FAMILY = ("t5", "llama", "gemma2")
LORA = {"r": 4, "target_modules": "all-linear"}


def build(architecture, seed=0, tokenizer=None, overrides=None, cls=None, **options):
    default_cls, flavor, size = ARCHITECTURES[architecture]
    if "pretrained_model_name_or_path" in options:
        options["config_overrides"] = overrides
    else:
        options |= {"flavor": flavor, "config_overrides": {**size, **(overrides or {})}}
    torch.manual_seed(seed)
    return (cls or default_cls)(tokenizer=tokenizer or tiny_tokenizer(), **options)


def make_batch(wrapper, label_counts=(9, 4, 0, 12), length=14, seed=1):
    """Rows with these numbers of labels; those with few enough are padded."""
    generator = torch.Generator().manual_seed(seed)
    counts, positions = torch.tensor(label_counts).unsqueeze(1), torch.arange(length)
    tokens = torch.randint(3, 259, (len(counts), length), generator=generator)
    mask = (positions < counts + 3).long()
    if wrapper.config.is_encoder_decoder:
        targets = torch.randint(3, 259, tokens.shape, generator=generator)
        labels = targets.masked_fill(positions >= counts, -100)
    else:
        labels = tokens.masked_fill((positions < 1) | (positions > counts), -100)
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": labels}


def plain_model(wrapper, dtype=torch.float64):
    config = copy.deepcopy(wrapper.config)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    plain = auto.from_config(config, attn_implementation="eager")
    if config.model_type in T5_TYPES:  # transformers shares these only if it ties the head too
        plain.encoder.embed_tokens.weight = plain.decoder.embed_tokens.weight = plain.shared.weight
    plain.load_state_dict(wrapper.model.state_dict())
    return plain.to(dtype)


def plain_logits(plain, batch):
    if plain.config.is_encoder_decoder:
        return plain(**batch, use_cache=False).logits
    # No real token sees padding on its right, and in float64 a row that is wholly masked gives NaN.
    return plain(batch["input_ids"], use_cache=False).logits


def plain_terms(plain, batch, z_loss):
    """Cross-entropy, z-loss and accuracy, from whole logits."""
    logits, labels = plain_logits(plain, batch), batch["labels"]
    if not plain.config.is_encoder_decoder:
        logits, labels = logits[:, :-1], labels[:, 1:]
    logits, labels = logits[labels != -100], labels[labels != -100]
    accuracy = (logits.argmax(-1) == labels).double().mean()
    return (
        torch.nn.functional.cross_entropy(logits, labels),
        z_loss * logits.logsumexp(-1).square().mean(),
        accuracy,
    )


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_tensors_close(actual, expected, tolerance=1e-4):
    """Each tensor's largest error is within `tolerance` of its own largest value."""
    assert actual.keys() == expected.keys()
    for name, reference in expected.items():
        error = (actual[name].double() - reference.double()).abs().max()
        assert error <= tolerance * reference.abs().max(), (
            f"{name} is off by {error / reference.abs().max():.2g}"
        )


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []
