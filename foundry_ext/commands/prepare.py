"""`foundry-ext prepare`: fill the token cache ahead of a run."""

from foundry_ext.config import RunConfig
from foundry_ext.data.tokens.corpus import load_corpus
from foundry_ext.models.sentinels import adapt_tokenizer_for_denoising
from foundry_ext.parallel.start import find_devices
from foundry_ext.training.resolve import resolve_run


def prepare(config: RunConfig) -> None:
    """Tokenise the text of every loader in the config, and say where the tokens are."""
    # The cache is keyed by the tokenizer, so this must be the very one that the run will have.
    tokenizer = resolve_run(config, find_devices).tokenizer
    if config.model.options.adapt_vocab_for_denoising:
        adapt_tokenizer_for_denoising(tokenizer)
    for key, loader in config.loaders().items():
        name = ".".join(map(str, key))
        if loader.options is None:
            print(f"{name}: nothing to prepare, as this `{loader.name}` loader doesn't use the token cache")
            continue
        for part in load_corpus(loader.options.dataset, tokenizer):
            print(f"{name}: {part.name}: {part.file.count:,} tokens in {part.file.path.parent}")
