"""The other side of each comparison: plain transformers, with none of our code."""

import functools
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from foundry_ext.commands.selftest.cases import LENGTH, LONG_LENGTH, VOCABULARY, hf_config

Z_LOSS = 1e-3
ROWS = 4  # More devices get these rows several times over, which leaves the mean loss as it is.
_REAL_TOKENS = (LENGTH, 200, 129, 37)
_DOCUMENT_STARTS = ((90, 91), (128,), (), (20,))


def plain_model(
    config: transformers.PretrainedConfig, attention: str = "eager"
) -> transformers.PreTrainedModel:
    auto = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=attention)


def make_batch(family: str, kind: str) -> dict[str, Tensor]:
    """`full` and `long` rows have no mask, `padded` ones end early, and `packed` ones also hold documents."""
    length, is_padded = LONG_LENGTH if kind == "long" else LENGTH, kind in ("padded", "packed")
    tokens = torch.randint(3, VOCABULARY, (ROWS, length), generator=torch.Generator().manual_seed(0))
    columns = torch.arange(length)
    real = columns < (torch.tensor(_REAL_TOKENS)[:, None] if is_padded else length)
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(~real, -100)}
    if hf_config(family).is_encoder_decoder:
        batch["labels"] = batch["labels"][:, 1::2].contiguous()
    if is_padded:
        batch["attention_mask"] = real.long()
    if kind == "packed":
        batch["sequence_id"] = torch.stack(
            [torch.bucketize(columns, torch.tensor(starts).long(), right=True) for starts in _DOCUMENT_STARTS]
        )
    return batch


@dataclass(frozen=True)
class Expected:
    loss: float
    gradients: dict[str, Tensor]  # a tied weight's is here under each of its names


@functools.cache
def expected(family: str, kind: str) -> Expected:
    """In float64 on the CPU. Each document goes through the model alone, so no mask is involved."""
    model, batch = plain_model(hf_config(family)).double(), make_batch(family, kind)
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    documents = batch.get("sequence_id", torch.zeros_like(batch["input_ids"]))
    terms = []
    for row, labels in enumerate(batch["labels"]):
        for number in documents[row, real[row]].unique():
            tokens = batch["input_ids"][row, real[row] & (documents[row] == number)]
            if model.config.is_encoder_decoder:
                targets = labels[labels != -100]
                logits = model(tokens[None], labels=targets[None], use_cache=False).logits[0]
            else:
                targets, logits = tokens[1:], model(tokens[None], use_cache=False).logits[0, :-1]
            cross_entropy = functional.cross_entropy(logits, targets, reduction="none")
            terms.append(cross_entropy + Z_LOSS * logits.logsumexp(-1).square())
    loss = torch.cat(terms).mean()
    loss.backward()
    # T5Gemma 2's weights for images take no part.
    named = ((name, parameter.grad) for name, parameter in model.named_parameters(remove_duplicate=False))
    return Expected(loss.item(), {name: grad for name, grad in named if grad is not None and grad.any()})
