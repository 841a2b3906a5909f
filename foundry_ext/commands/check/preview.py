"""One example as text, for a user to look at before a run."""

import itertools

import numpy as np
from transformers import PreTrainedTokenizerBase

from foundry_ext.commands.check.streams import is_at_hand
from foundry_ext.config.datasets import FinetuningDataset
from foundry_ext.config.loaders import FinetuningLoaderOptions, TextLoaderOptions
from foundry_ext.config.sections import LoaderSection
from foundry_ext.data.finetuning.encoder import NUMBER, SCORED
from foundry_ext.data.loaders import LoaderContext, build_objective, finetuning_source
from foundry_ext.data.randomness import make_key
from foundry_ext.data.tokens.cache import reading
from foundry_ext.data.tokens.corpus import open_sources
from foundry_ext.data.tokens.encoder import ID_BITS, DocumentEncoder
from foundry_ext.errors import DataError
from foundry_ext.ops.loss.terms import IGNORE_INDEX
from foundry_ext.storage import is_remote


def decoded_example(
    loader: LoaderSection,
    tokenizer: PreTrainedTokenizerBase,
    *,
    is_encoder_decoder: bool,
    max_seq_len: int | None = None,
) -> dict[str, str] | None:
    """The first example's `input`, and its `target` unless that is the next token.

    Only the start of the text is read, and nothing is cached or downloaded: the result is None for data
    that may lie elsewhere and for loaders that aren't ours.
    """
    options = loader.options
    if options is None:
        return None
    if isinstance(options, FinetuningLoaderOptions):
        if options.dataset.hf_name or any(map(is_remote, options.dataset.path or ())):
            return None
        return _finetuning_example(options.dataset, tokenizer, is_encoder_decoder)
    assert isinstance(options, TextLoaderOptions)
    context = LoaderContext(1, is_encoder_decoder=is_encoder_decoder, max_seq_len=max_seq_len)
    objective = build_objective(options, tokenizer, context)
    dataset = options.dataset
    if not is_at_hand(dataset):
        return None

    length = objective.chunk_lengths[0]
    with reading():
        source, _ = open_sources(dataset)[0]
        runs = DocumentEncoder(tokenizer).encode(source.documents(lambda share: None), source.name)
        tokens = list(itertools.islice(itertools.chain.from_iterable(runs), length))
    if len(tokens) < length:
        raise DataError(f"{source.name} has {len(tokens)} tokens, and one example takes {length}. Add text.")
    rows = objective.rows(0, np.array([tokens], np.int64), make_key(context.seed))
    inputs, labels = rows["input_ids"][0], rows["labels"][0]
    if options.name == "text":
        return {"input": tokenizer.decode(inputs)}
    shown = rows.get("attention_mask", np.ones_like(rows["input_ids"]))[0] == 1
    if not is_encoder_decoder:
        shown &= labels == IGNORE_INDEX
    return {
        "input": tokenizer.decode(inputs[shown]),
        "target": tokenizer.decode(labels[labels != IGNORE_INDEX]),
    }


def _finetuning_example(
    dataset: FinetuningDataset, tokenizer: PreTrainedTokenizerBase, is_encoder_decoder: bool
) -> dict[str, str]:
    with reading():
        source, encoder = finetuning_source(dataset, tokenizer, is_encoder_decoder)
        first = itertools.islice(source.documents(lambda share: None), 1)
        tokens = next(encoder.encode(first, source.name), None)
    if tokens is None:
        raise DataError(f"{source.name} holds no examples.")
    tokens = tokens[tokens & NUMBER == 0]
    ids, is_scored = tokens & ID_BITS, tokens >= SCORED
    return {"input": tokenizer.decode(ids[~is_scored]), "target": tokenizer.decode(ids[is_scored])}
