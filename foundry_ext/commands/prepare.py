"""`foundry-ext prepare`: fill the token cache ahead of a run."""

import os

from torch import nn

from foundry_ext.config import RunConfig
from foundry_ext.config.datasets import DatasetOptions
from foundry_ext.data.loaders import LoaderContext, build_examples
from foundry_ext.data.tokens.corpus import load_corpus
from foundry_ext.models.description import describe
from foundry_ext.models.sentinels import adapt_tokenizer_for_denoising
from foundry_ext.models.weights import weightless
from foundry_ext.parallel.start import find_devices
from foundry_ext.training.resolve import resolve_run


def prepare(config: RunConfig) -> None:
    """Tokenise the text of every loader in the config, and say where the tokens are."""
    # The cache is keyed by the tokenizer, so this must be the very one that the run will have.
    run = resolve_run(config, find_devices)
    tokenizer = run.tokenizer
    if config.model.options.adapt_vocab_for_denoising:
        adapt_tokenizer_for_denoising(tokenizer)
    for key, loader in config.loaders().items():
        name = ".".join(map(str, key))
        if loader.options is None:
            print(f"{name}: nothing to prepare, as this `{loader.name}` loader doesn't use the token cache")
            continue
        dataset, is_train = loader.options.dataset, name == "train_loader"
        if isinstance(dataset, DatasetOptions):
            parts = load_corpus(dataset, tokenizer, is_train)
        else:  # a pair's tokens depend on the kind of model
            with weightless():
                model = run.spec.cls.from_model_args(run.model_args(tokenizer))
            assert isinstance(model, nn.Module)
            is_encoder_decoder = describe(model).is_encoder_decoder
            context = LoaderContext(
                1, is_train=is_train, is_encoder_decoder=is_encoder_decoder, max_seq_len=config.max_seq_len
            )
            parts = build_examples(loader.options, tokenizer, context).parts
        for part in parts:
            if os.environ.get("RANK", "0") == "0":  # each rank took a share of the work, and has it all now
                print(f"{name}: {part.summary}: {part.tokens.count:,} tokens in {part.tokens.folder}")
