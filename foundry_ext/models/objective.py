"""Checks, as a wrapper is built, that it computes the logits and the loss that the model's own code does."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from foundry_ext.attention.documents import attention_inputs
from foundry_ext.errors import ConfigError
from foundry_ext.models import head, miniature
from foundry_ext.models.experts import Balancing
from foundry_ext.models.structure import find_block_lists
from foundry_ext.ops.loss.terms import IGNORE_INDEX, target_tokens


def model_inputs(model: PreTrainedModel, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the model's forward pass, without labels."""
    inputs = {"input_ids": batch["input_ids"], "use_cache": False}
    if not model.config.is_encoder_decoder:
        return inputs | attention_inputs(model, batch)
    decoder_input_ids = batch.get("decoder_input_ids")
    if decoder_input_ids is None:
        decoder_input_ids = _decoder_inputs(model, batch["labels"])
    masks = {name: batch.get(name) for name in ("attention_mask", "decoder_attention_mask")}
    return inputs | masks | {"decoder_input_ids": decoder_input_ids}


def _decoder_inputs(model: PreTrainedModel, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    shifted = functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORE_INDEX, model.config.pad_token_id)


def head_is_plain(wrapper: Any) -> bool:
    """Whether the fused loss may stand in for the head. Some families scale or cap around theirs."""
    model = wrapper.hf_model
    if type(model.get_output_embeddings()) is nn.Linear and _reproduces_logits(wrapper):
        return True
    warnings.warn(
        f"{type(model).__name__}'s logits aren't a linear layer on `hidden_states`, so the loss is "
        "computed from the model's own whole logits, without `hidden_states`. That needs more memory.",
        stacklevel=3,
    )
    return False


def _reproduces_logits(wrapper: Any) -> bool:
    """Tried on a copy without blocks. It keeps its width, on which a subclass's scaling may depend."""
    tokens, config = torch.arange(8).unsqueeze(0), copy.deepcopy(wrapper.hf_model.config)
    batch = {"input_ids": tokens} | ({"decoder_input_ids": 7 - tokens} if config.is_encoder_decoder else {})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            config.num_hidden_layers = config.num_decoder_layers = 1
            config.vocab_size, config.pad_token_id, config.decoder_start_token_id = 8, 0, 0
            config.output_router_logits = False
            twin = miniature.empty_model(type(wrapper.hf_model), config)
            for blocks in find_block_lists(twin):
                del blocks[:]
            miniature.randomise(twin, std=1)  # large enough to hit a cap
            stand_in = copy.copy(wrapper)
            stand_in._modules = {"model": twin}
            hidden = stand_in.hidden_states(batch)
            logits = head.whole_logits(twin.get_output_embeddings(), wrapper._softcap, hidden)
            return torch.allclose(logits, twin(**batch, use_cache=False).logits, rtol=1e-4, atol=1e-3)
        except Exception:  # any family may come here, and whole logits are right for all of them
            return False


def check_objective(model: PreTrainedModel, only_warn: bool) -> None:
    """Refuse a model that transformers trains on another loss than ours. Tried on a small copy."""
    name, failure = type(model).__name__, None
    # Four layers reach the routers of families that start with dense ones. A few can't lose any layer.
    for depth in (4 if getattr(model.config, "output_router_logits", False) else 2, None):
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(0)
                config = miniature.small_config(model.config, depth)
                difference = _difference(miniature.random_model(type(model), config))
            break
        except Exception as error:  # any family may come here, with errors of its own
            failure = error
    else:
        warnings.warn(
            f"{name}'s own loss couldn't be compared with ours ({type(failure).__name__}: {failure}). "
            "Any term that it has beside cross-entropy is left out.",
            stacklevel=3,
        )
        return
    if difference and only_warn:
        warnings.warn(f"{name} {difference}. Your subclass's loss must see to that.", stacklevel=3)
    elif difference:
        raise ConfigError(
            f"{name} {difference}, so this wrapper would train it wrongly. Use Foundry's own hf_causal_lm, "
            "or a subclass that overrides `loss`."
        )


def _difference(twin: PreTrainedModel) -> str | None:
    is_causal = not twin.config.is_encoder_decoder
    labels = torch.randint(4, miniature.VOCABULARY - 1, (1, 8)).repeat(2, 1)
    labels[1, -3] += 1  # not the last token, which mBART moves to the front of its decoder's input
    batch = {"input_ids": labels if is_causal else labels[:1].flip(1).repeat(2, 1), "labels": labels}
    targets = target_tokens(batch, is_causal)

    if balancing := Balancing.of(twin):
        with balancing.recording(twin) as router_logits:
            logits = twin(**model_inputs(twin, batch), return_dict=True).logits
        further = balancing.loss(router_logits, None)
    else:
        logits, further = twin(**model_inputs(twin, batch), return_dict=True).logits, torch.zeros(())
    if logits.shape[:2] != labels.shape:
        return "doesn't give one prediction for each token"
    if not torch.allclose(logits[0, :-3], logits[1, :-3], rtol=1e-4, atol=1e-4):
        return "sees the tokens that it is to predict, as its attention isn't causal"
    ours = functional.cross_entropy(logits.flatten(0, 1), targets.flatten()) + further

    # The decoders of BART and its kin leave the shifting of labels to their caller.
    for given in (labels, targets):
        own = twin(input_ids=batch["input_ids"], labels=given.clone(), use_cache=False, return_dict=True).loss
        if torch.allclose(own, ours, rtol=1e-5):
            return None
    return "has a loss that is not the cross-entropy of the next token, with or without load balancing"
