"""`foundry-ext prepare`: fill the token cache ahead of a run."""

from collections.abc import Mapping
from typing import Any

from foundry_ext.config import RunConfig, parse_config
from foundry_ext.config.loaders import parse_loader
from foundry_ext.data.loaders import plain_copy
from foundry_ext.data.tokenizer import adapt_tokenizer_for_denoising, build_tokenizer
from foundry_ext.data.tokens.corpus import load_corpus
from foundry_ext.spec import train_specs
from foundry_ext.training.plugins import load_plugins


def prepare(config: RunConfig | Mapping[str, Any]) -> None:
    """Tokenise the text of every loader in the config, and say where the tokens are."""
    if not isinstance(config, RunConfig):
        config = parse_config(config)
    load_plugins(config, to_train=False)
    # The cache is keyed by the tokenizer, so this must be the very one that the run will have.
    spec = train_specs().get(config.model["name"])
    tokenizer = ((spec and spec.build_tokenizer_fn) or build_tokenizer)(config.tokenizer)
    if config.model.get("adapt_vocab_for_denoising"):
        adapt_tokenizer_for_denoising(tokenizer)

    loaders = {"train_loader": config.train_loader, "eval_loader": config.eval_loader}
    loaders |= {f"eval_loaders.{index}": loader for index, loader in enumerate(config.eval_loaders or ())}
    for key, loader in loaders.items():
        if loader is None:
            continue
        if (options := parse_loader(plain_copy(loader))) is None:
            print(f"{key}: nothing to prepare, as this `{loader['name']}` loader doesn't use the token cache")
            continue
        for part in load_corpus(options.dataset, tokenizer):
            print(f"{key}: {part.name}: {part.file.count:,} tokens in {part.file.path.parent}")
