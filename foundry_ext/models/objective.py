"""Checks that a wrapper computes the logits and the loss that a model's own code does.

Our own families are tested for that. Any other model is tried as its wrapper is built.
"""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from foundry_ext.attention.backbone import backbone_of
from foundry_ext.attention.blockwise import BLOCKWISE, is_adapted
from foundry_ext.attention.documents import attention_inputs, keeps_documents_apart, packed_pair_inputs
from foundry_ext.attention.select import EAGER, SDPA, set_backend
from foundry_ext.errors import ConfigError
from foundry_ext.models import head, miniature
from foundry_ext.models.configs import stack_configs
from foundry_ext.models.description import Batch
from foundry_ext.models.experts import Balancing
from foundry_ext.models.weights import is_weightless
from foundry_ext.ops.loss.terms import IGNORE_INDEX, target_tokens


def model_inputs(model: PreTrainedModel, batch: Batch) -> dict[str, object]:
    """The arguments of the model's forward pass, without labels."""
    inputs = {"input_ids": batch["input_ids"], "use_cache": False}
    if not model.config.is_encoder_decoder:
        return inputs | attention_inputs(model, batch)
    decoder_input_ids = batch.get("decoder_input_ids")
    if decoder_input_ids is None:
        decoder_input_ids = _decoder_inputs(model, batch["labels"])
    if batch.get("sequence_id") is not None or batch.get("decoder_sequence_id") is not None:
        return inputs | packed_pair_inputs(model, batch, decoder_input_ids)
    masks = {name: batch.get(name) for name in ("attention_mask", "decoder_attention_mask")}
    return inputs | masks | {"decoder_input_ids": decoder_input_ids}


def _decoder_inputs(model: PreTrainedModel, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    shifted = functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORE_INDEX, model.config.pad_token_id)


class Comparison(NamedTuple):
    """What a trial of a model found."""

    difference: str | None = None  # how its objective differs from ours, as the rest of a sentence
    has_linear_head: bool = True  # whether its logits are its head's on its backbone's output, soft-cap apart
    takes_our_masks: bool = True  # False if its layers compute with the mask, so that it must be a tensor
    keeps_documents_apart: bool = True  # False if a packed row would be accepted and give other logits


def compare(model: PreTrainedModel, init_device: str) -> Comparison:
    """Try a small random copy of the model or, if none can be made, the model itself."""
    # Four layers reach the routers of families that start with dense ones. A few can't lose any layer.
    for depth in (4 if getattr(model.config, "output_router_logits", False) else 2, None):
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                twin = miniature.random_model(type(model), miniature.small_config(model.config, depth))
                return _try(twin, is_adapted(model))
        except Exception as error:  # a family's sizes may depend on each other in any way
            failure = f"{type(error).__name__}: {error}"

    name = type(model).__name__
    if init_device != "cpu":
        raise ConfigError(
            f"{name}'s own loss must be compared with ours, and no small copy of it runs ({failure}). "
            "Set model.init_device: cpu, to compare them at its real size."
        )
    if is_weightless():  # only its shapes are wanted, and the model that is trained will be tried
        return Comparison(has_linear_head=False)
    modes = {module: module.training for module in model.modules()}
    backend = model.config._attn_implementation
    try:
        with torch.random.fork_rng(devices=[]):
            return _try(model.eval(), is_adapted(model))
    except Exception as error:
        raise ConfigError(
            f"{name}'s own loss can't be compared with ours, as it fails on a batch of text "
            f"({type(error).__name__}: {error}). Use Foundry's own hf_causal_lm."
        ) from error
    finally:
        set_backend(model, backend)
        for module, is_training in modes.items():
            module.training = is_training


@torch.no_grad()
def _try(model: PreTrainedModel, wants_our_masks: bool) -> Comparison:
    """This changes the model's attention backend."""
    is_causal = not model.config.is_encoder_decoder
    labels = torch.randint(4, miniature.VOCABULARY - 1, (1, 8), generator=torch.Generator().manual_seed(0))
    labels = labels.repeat(2, 1).to(model.device)
    labels[1, -3] += 1  # not the last token, which mBART moves to the front of its decoder's input
    batch = {"input_ids": labels if is_causal else labels[:1].flip(1).repeat(2, 1), "labels": labels}

    set_backend(model, EAGER)
    if balancing := Balancing.of(model):
        with balancing.recording(model) as router_logits:
            logits = _logits(model, batch)
        balancing_loss = balancing.loss(router_logits, None)
    else:
        logits, balancing_loss = _logits(model, batch), torch.zeros(())
    if logits.shape[:2] != labels.shape:
        return Comparison("doesn't give one prediction for each token", has_linear_head=False)
    difference = _difference(model, batch, logits, balancing_loss)
    hidden = backbone_of(model)(**model_inputs(model, batch), return_dict=True).get("last_hidden_state")
    has_linear_head = hidden is not None and gives_logits(model, hidden, logits)

    with balancing.recording(model) if balancing else contextlib.nullcontext():
        takes_our_masks = wants_our_masks and _takes_our_masks(model, batch, logits)
        set_backend(model, BLOCKWISE if takes_our_masks else own_backend(model))
        packs = not is_causal or not keeps_documents_apart(model) or _packs_exactly(model, labels, logits)
    return Comparison(difference, has_linear_head, takes_our_masks, packs)


def own_backend(model: PreTrainedModel) -> str:
    """The best of transformers' exact backends, for a model that can't take our masks."""
    has_softcap = vars(model.config).get("attn_logit_softcapping") is not None
    return SDPA if model._supports_sdpa and not has_softcap else EAGER


def _logits(model: PreTrainedModel, batch: Batch) -> Tensor:
    return model(**model_inputs(model, batch), return_dict=True).logits


def _are_alike(logits: Tensor, others: Tensor) -> bool:
    tolerance = max(1e-4, 8 * torch.finfo(logits.dtype).eps) * float(logits.abs().max())
    return torch.allclose(logits, others, rtol=0, atol=tolerance)


def _difference(model: PreTrainedModel, batch: Batch, logits: Tensor, balancing_loss: Tensor) -> str | None:
    if not torch.allclose(logits[0, :-3], logits[1, :-3], rtol=1e-4, atol=1e-4):
        return "sees the tokens that it is to predict, as its attention isn't causal"
    targets = target_tokens(batch, is_causal=not model.config.is_encoder_decoder)
    ours = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten()) + balancing_loss
    # The decoders of BART and its kin leave the shifting of labels to their caller.
    for labels in (batch["labels"], targets):
        own = model(
            input_ids=batch["input_ids"], labels=labels.clone(), use_cache=False, return_dict=True
        ).loss
        if torch.allclose(own.float(), ours, rtol=1e-5):
            return None
    return "has a loss that is not the cross-entropy of the next token, with or without load balancing"


def _takes_our_masks(model: PreTrainedModel, batch: Batch, logits: Tensor) -> bool:
    set_backend(model, BLOCKWISE)
    try:
        return _are_alike(logits, _logits(model, batch))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # it took ours for a usual mask
        return False


def _packs_exactly(model: PreTrainedModel, tokens: Tensor, logits: Tensor) -> bool:
    """RoBERTa, for one, takes `position_ids` but doesn't count its own from zero."""
    documents = torch.arange(len(tokens), device=tokens.device).repeat_interleave(tokens.shape[1])
    packed = _logits(model, {"input_ids": tokens.view(1, -1), "sequence_id": documents.unsqueeze(0)})
    return _are_alike(logits, packed.view_as(logits))


def gives_logits(model: PreTrainedModel, hidden: Tensor, logits: Tensor) -> bool:
    """Whether the fused loss, given `hidden`, would score these logits."""
    output_head = model.get_output_embeddings()
    if type(output_head) is not nn.Linear or hidden.shape != (*logits.shape[:2], output_head.in_features):
        return False
    ours = head.whole_logits(output_head, head.softcap_of(model.config), hidden).to(logits.dtype)
    return ours.shape == logits.shape and torch.allclose(
        ours, logits, rtol=1e-5, atol=1e-5 * float(logits.abs().max())
    )


def wide_miniature(model: PreTrainedModel) -> PreTrainedModel:
    """A small random copy that keeps the width, on which a scaling may depend."""
    config = miniature.small_config(model.config, depth=2)
    config.output_router_logits = False
    for name, real in (stack_configs(model.config) or {"whole": model.config}).items():
        stack_configs(config).get(name, config).hidden_size = real.hidden_size
    twin = miniature.empty_model(type(model), config)
    return miniature.randomise(twin, std=1)  # enough to reach a soft-cap
