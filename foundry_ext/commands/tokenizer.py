"""`foundry-ext tokenizer`: train a tokenizer on a corpus."""

import warnings
from pathlib import Path

from foundry_ext.config.datasets import DatasetOptions
from foundry_ext.config.validation import validate_or_raise
from foundry_ext.data.tokenizer_saving import save_tokenizer
from foundry_ext.data.tokenizer_training import (
    STYLES,
    learnt_size,
    sample_passages,
    sentencepiece_model,
    train_tokenizer,
)
from foundry_ext.data.tokens.cache import reading
from foundry_ext.data.tokens.corpus import open_sources
from foundry_ext.errors import ConfigError, DataError

_PASSAGES_MEASURED = 200


def write_tokenizer(dataset: dict[str, object], out: Path, style: str, vocab_size: int, sample: int) -> None:
    """`dataset` has the keys of a loader's block that say what to read, and `sample` is in characters."""
    options = validate_or_raise(DatasetOptions, dataset)
    learnt_size(STYLES[style], vocab_size)
    if sample < 1:
        raise ConfigError(f"--sample is {sample}. Give a number of characters, such as 50000000.")
    if out.is_file() or any(out.glob("tokenizer*")):
        raise ConfigError(f"{out} is a file, or has a tokenizer that models may need. Give another folder.")

    with reading():
        ((source, _),) = open_sources(options)
        passages = sample_passages(source.documents(lambda share: None), sample)
    if not passages:
        raise DataError(f"{source.name} holds no text: the corpus is empty.")
    tokenizer = train_tokenizer(passages, STYLES[style], vocab_size)
    if len(tokenizer) < vocab_size:
        warnings.warn(
            f"The text gives only {len(tokenizer):,} of the {vocab_size:,} tokens: each of its words is one "
            "already. Add text, or lower --vocab_size.",
            stacklevel=1,
        )
    try:
        save_tokenizer(tokenizer, out)
        if STYLES[style].is_sentencepiece:
            (out / "tokenizer.model").write_bytes(sentencepiece_model(tokenizer))
    except OSError as failure:
        raise ConfigError(f"{out} can't be written ({failure.strerror}). Give another folder.") from None
    text = "".join(passages[:: len(passages) // _PASSAGES_MEASURED + 1])
    print(
        f"Wrote {out}: {len(tokenizer):,} tokens, learnt from {sum(map(len, passages)):,} characters "
        f"of {source.summary()}, "
        f"which take {len(text) / len(tokenizer.tokenize(text)):.2f} characters a token."
    )
