"""Tries any model type of transformers at a tiny size, against that model's own forward pass."""

import copy
import warnings

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from foundry_ext import HuggingFaceModelWithZLoss, get_train_spec
from foundry_ext.errors import ConfigError
from foundry_ext.models import miniature
from foundry_ext.training.specs import spec_for_model_type
from tests.support import layouts

_BOTH_KINDS = ["sliding_attention", "full_attention"]
# Where a family's default config isn't one that a published model has, or can't be shrunk by name alone.
_SETTINGS = {
    "deepseek_v3": {"first_k_dense_replace": 1},
    "roc_bert": {"shape_vocab_size": 8, "shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "dbrx": {
        "attn_config": {"clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"moe_num_experts": 4, "moe_top_k": 2},
    },
    "fsmt": {"src_vocab_size": 67, "tgt_vocab_size": 67},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1]},
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gemma4_text": {"num_hidden_layers": 2, "layer_types": _BOTH_KINDS, "global_head_dim": 16},
    "lfm2_moe": {"num_hidden_layers": 2, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "use_mamba_kernels": False,
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
    },
    "zamba2": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2},
}


def saved_tiny(model_type, folder, seq2seq=False, **settings):
    """Saves a model whose every weight matters. Its balancing loss, if it has one, is on."""
    config = AutoConfig.for_model(model_type, **_SETTINGS.get(model_type, {}))
    config = config.get_text_config() if hasattr(config, "text_config") else config
    config = miniature.small_config(
        config, None if model_type.startswith("zamba") else 3 if model_type == "recurrent_gemma" else 2
    )
    if not model_type.startswith("t5gemma"):  # whose nested configs each have a vocabulary
        config.update({"vocab_size": layouts.VOCABULARY, "decoder_vocab_size": layouts.VOCABULARY})
    if hasattr(config, "output_router_logits"):
        config.update({"output_router_logits": not seq2seq, "router_aux_loss_coef": 0.1})
    if not seq2seq:
        config.is_decoder = True
    elif getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    config.update(settings)
    torch.manual_seed(0)
    auto = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config)).num_parameters() > 20_000_000:
            raise ValueError("it has sizes that can't be reduced")
    model = auto.from_config(config)
    if model_type == "mt5":  # as published
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() * 0.1)
    with torch.no_grad():
        saved = model.state_dict(keep_vars=True)
        for tensor in {each for each in saved.values() if each.is_floating_point()}:
            is_table = not tensor.requires_grad if isinstance(tensor, torch.nn.Parameter) else tensor.ndim > 2
            noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(tensor.numel()))
            if tensor.ndim == 3 and not is_table:
                tensor.zero_()  # transformers leaves Llama 4's experts uninitialised
            tensor += 0 if is_table else 0.1 * noise
    model.save_pretrained(folder)
    return folder


def wrapper_class(config):
    if spec := spec_for_model_type(config.model_type):
        return spec.cls
    return HuggingFaceModelWithZLoss if config.is_encoder_decoder else get_train_spec("hf_decoder").cls


def load(folder, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*whole logits")
        warnings.filterwarnings("error", ".*has no place")
        cls = wrapper_class(AutoConfig.from_pretrained(folder))
        return cls(pretrained_model_name_or_path=str(folder), **options).eval()


def load_plain(folder):
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager").eval()


def padded_batch(is_encoder_decoder):
    tokens = torch.randint(4, 60, (2, 3, 16), generator=torch.Generator().manual_seed(1))
    real = torch.arange(16) < torch.tensor([[16], [9], [12]])
    labels = tokens[int(is_encoder_decoder)].masked_fill(~real, -100)
    return {"input_ids": tokens[0], "attention_mask": real.long(), "labels": labels}


def assert_same_objective(wrapper, plain):
    """The loss and every gradient, against those of `plain(labels=...)`."""
    batch = padded_batch(plain.config.is_encoder_decoder)
    ours = wrapper.loss(wrapper(batch), batch)["total"]
    ours.backward()
    # BART's decoder and its kin take labels that are already shifted.
    for labels in (batch["labels"], wrapper.targets(batch)):
        own = plain(**{**batch, "labels": labels.clone()}, use_cache=False).loss
        if torch.allclose(own.float(), ours, rtol=2e-5):
            break
    else:
        raise AssertionError(f"the loss is {ours:.6f}, and {own:.6f} in transformers")
    own.backward()
    expected = {name: each.grad for name, each in plain.named_parameters() if each.grad is not None}
    ours_by_name = dict(wrapper.model.named_parameters(remove_duplicate=False))
    largest = max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        if ours_by_name[name].requires_grad:
            error = (ours_by_name[name].grad - gradient).abs().max()
            assert error <= 1e-4 * (gradient.abs().max() + 1e-2 * largest), f"{name} is off by {error:.2g}"


@torch.no_grad()
def keeps_documents_apart(wrapper, plain):
    """False if packed rows are refused."""
    tokens = padded_batch(False)["input_ids"][:1]
    batch = {"input_ids": tokens, "labels": tokens, "sequence_id": (torch.arange(16) >= 7).long()[None]}
    try:
        packed = wrapper(batch).logits
    except ConfigError:
        return False
    apart = [plain(input_ids=part, use_cache=False).logits for part in tokens.split([7, 9], dim=1)]
    torch.testing.assert_close(packed, torch.cat(apart, dim=1).float(), rtol=1e-4, atol=1e-4)
    return True


def starts_from_scratch(folder):
    """False if that is refused. Vectors start as transformers starts them, wherever that is a constant."""
    try:
        wrapper = load(folder, pretrained=False, init_device="meta").to("cpu")
    except ConfigError:
        return False
    plain = type(wrapper.model)._from_config(copy.deepcopy(wrapper.config), attn_implementation="eager")
    for name, expected in plain.named_parameters():
        actual = wrapper.model.get_parameter(name)
        assert actual.isfinite().all(), name
        is_linear = (
            isinstance(plain.get_submodule(name.rpartition(".")[0]), torch.nn.Linear) and actual.ndim == 2
        )
        if (not is_linear and (expected == expected.flatten()[0]).all()) or not expected.requires_grad:
            assert torch.equal(actual, expected), f"{name} starts differently"
    return True


def split_gradient_errors(folder, axes):
    """On one of two ranks: by axis, how far its gradients are from one process's, or why it fails."""
    # A balancing loss depends on how the batch is cut into microbatches.
    balances = hasattr(AutoConfig.from_pretrained(folder), "output_router_logits")
    options = {"config_overrides": {"output_router_logits": False} if balances else {}}
    whole, wrappers = load(folder, **options), {axis: load(folder, **options) for axis in axes}
    whole(layouts.global_batch(0, False)).loss.backward()
    expected = {name: each.grad for name, each in whole.model.named_parameters(remove_duplicate=False)}
    errors = {}
    for axis, wrapper in wrappers.items():
        try:
            step = layouts.one_step(*layouts.lay_out(layouts.Case("", {axis: 2}), wrapper=wrapper), 0)
            errors[axis] = max(
                float(
                    (each - expected[name]).abs().max() / (expected[name].abs().max() + 1e-3 * step["norm"])
                )
                for name, each in step["gradients"].items()
            )
        except Exception as error:
            errors[axis] = f"{type(error).__name__}: {str(error)[:80]}"
    return errors
