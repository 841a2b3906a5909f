"""Text, and small tokenizers of each kind that the loaders meet, for the data tests."""

import functools
import json
import random

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from foundry_ext.data.loaders import LoaderContext, build_dataloader

SENTINELS = [f"<extra_id_{number}>" for number in range(100)]
PAD, EOS, UNK = 0, 1, 2
FIRST_WORD = 6
WORD_COUNT = 20_000

_SENTENCE = 'the quick naïve fox jumps over a lazy dog, café; and "says" 12 things. </s> <s> <extra_id_0>'
_WORDS = _SENTENCE.split()


def prose(words, seed=0):
    rng = random.Random(seed)
    return "".join(rng.choice(_WORDS) + rng.choice("       \n") for _ in range(words)).strip()


def numbered(start, stop):
    """Text whose tokens under `word_tokenizer` are all different, so each tells where it came from."""
    return " ".join(f"w{number}" for number in range(start, stop))


def _wrapped(backend, **special):
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **special)


@functools.cache
def word_tokenizer():
    """Word `w<n>` has id FIRST_WORD + n, and the sentinels run down from the last id, as T5's do."""
    pieces = ["<pad>", "</s>", "<unk>", "[NLU]", "[NLG]", "[S2S]", *numbered(0, WORD_COUNT).split()]
    vocabulary = {piece: index for index, piece in enumerate(pieces + SENTINELS[::-1])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _wrapped(backend, pad_token="<pad>", unk_token="<unk>", additional_special_tokens=SENTINELS)


def unigram_tokenizer(size=200):
    """Like T5's, whose special tokens are also pieces of its ordinary vocabulary."""
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>")]
    pieces += [(character, -9.0) for character in sorted(set("▁" + "".join(_WORDS)))]
    pieces += [(f"▁{word}", -5.0) for word in _WORDS if "<" not in word]
    pieces += [(f"▁filler{number}", -20.0) for number in range(size - 100 - len(pieces))]
    backend = Tokenizer(models.Unigram(pieces + [(name, 0.0) for name in SENTINELS[::-1]], unk_id=UNK))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    return _wrapped(backend, pad_token="<pad>", unk_token="<unk>", additional_special_tokens=SENTINELS)


def byte_tokenizer():
    """Like GPT-2's and SmolLM's: lossless, with no pad token and no sentinels."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([prose(300)], trainer)
    return _wrapped(backend)


def prefixing_tokenizer():
    """Like Llama 2's: a BOS and a space before every text, and merges that can build a special token."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("▁?[^▁<\n]+|<[^▁\n]*"), "isolated")
    trainer = trainers.BpeTrainer(
        vocab_size=150, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator([prose(300)], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return _wrapped(backend, bos_token="<s>", unk_token="<unk>")


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def loader_of(dataset, batch_size=4, *, tokenizer=None, mixture=None, settings=None, **context):
    """A `text` loader, or `text_denoising` for an encoder-decoder or with a `mixture`."""
    dataset = {key: str(value) if hasattr(value, "exists") else value for key, value in dataset.items()}
    config = {"name": "text", "dataset": dataset, **(settings or {})}
    if mixture is not None or context.get("is_encoder_decoder"):
        config |= {"name": "text_denoising", "mixture_of_denoisers": mixture}
    tokenizer = word_tokenizer() if tokenizer is None else tokenizer
    return build_dataloader(config, tokenizer, LoaderContext(batch_size, **context)).dataloader


def stacked(batches):
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def same_rows(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)
