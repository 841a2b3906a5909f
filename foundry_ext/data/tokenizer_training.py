"""Train a lossless BPE tokenizer on a sample of a corpus."""

import json
import random
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges
from transformers.utils.sentencepiece_model_pb2_new import ModelProto

from foundry_ext.errors import ConfigError

_PASSAGE = 2048  # characters; the unit of the sample
_ALPHABET_COVERAGE = 0.9995  # rarer characters are spelt in bytes, as in SentencePiece
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_SENTINELS = [f"<extra_id_{number}>" for number in range(100)]
_FEWEST_LEARNT = 16
# Words, numbers, punctuation and white space are never merged, so no token can spell a special or byte one.
_WORDS = r"[ '’]?[\p{L}\p{M}]{1,64}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,16}|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class Style:
    special_tokens: dict[str, str]  # in the order of their ids
    template: str  # what `tokenizer(text)` puts around the text
    is_sentencepiece: bool = False  # whether it follows SentencePiece's rules, which llama.cpp needs


STYLES = {
    "t5": Style({"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}, "{} </s>"),
    "llama": Style(
        {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"},
        "<s> {}",
        is_sentencepiece=True,
    ),
}


def learnt_size(style: Style, vocab_size: int) -> int:
    """How much of the vocabulary is left for characters and their merges."""
    reserved = len(style.special_tokens) + len(_BYTES) + len(_SENTINELS)
    if vocab_size < reserved + _FEWEST_LEARNT:
        raise ConfigError(
            f"--vocab_size is {vocab_size}, and the special tokens, bytes and sentinels alone take "
            f"{reserved}. Give at least {reserved + _FEWEST_LEARNT}; 32000 is usual."
        )
    return vocab_size - reserved


def sample_passages(documents: Iterable[str | Iterator[str]], characters: int) -> list[str]:
    """A uniform sample of all the text, the same each time, by reservoir sampling."""
    rng, size = random.Random(0), max(characters // _PASSAGE, 1)
    sample: list[str] = []
    for seen, passage in enumerate(_passages(documents)):
        if seen < size:
            sample.append(passage)
        elif (slot := rng.randrange(seen + 1)) < size:
            sample[slot] = passage
    return sample


def _passages(documents: Iterable[str | Iterator[str]]) -> Iterator[str]:
    text = ""
    for document in documents:
        for block in [document] if isinstance(document, str) else document:
            text += block
            whole = len(text) - len(text) % _PASSAGE
            yield from (text[start : start + _PASSAGE] for start in range(0, whole, _PASSAGE))
            text = text[whole:]
        text += "\n" * bool(text)
    if text:
        yield text


def train_tokenizer(passages: list[str], style: Style, vocab_size: int) -> PreTrainedTokenizerFast:
    """BPE and not Unigram, whose trainer is slower, needs more memory and varies from run to run."""
    size = learnt_size(style, vocab_size)
    if style.is_sentencepiece:
        passages = [passage.replace("▁", " ") for passage in passages]
    alphabet = _alphabet(passages, most=size * 3 // 4)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_WORDS), "isolated")
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=sys.stdout.isatty(),
    )
    backend.train_from_iterator(passages, trainer, len(passages))
    learnt = json.loads(backend.to_str())["model"]

    # As in T5, the sentinels count down from the last id.
    pieces = [*style.special_tokens.values(), *_BYTES, *sorted(learnt["vocab"], key=learnt["vocab"].get)]
    ids = {piece: index for index, piece in enumerate(pieces + _SENTINELS[::-1])}
    backend.model = models.BPE(ids, list(map(tuple, learnt["merges"])), unk_token="<unk>", byte_fallback=True)
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    if style.is_sentencepiece:
        _follow_sentencepiece(backend, ids)
    backend.post_processor = processors.TemplateProcessing(
        single=style.template.format("$A"),
        pair=f"{style.template.format('$A')} {style.template.format('$B')}",
        special_tokens=[(name, ids[name]) for name in style.template.split() if name in ids],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        additional_special_tokens=_SENTINELS,
        add_prefix_space=False,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **style.special_tokens,
    )


def _follow_sentencepiece(backend: Tokenizer, ids: dict[str, int]) -> None:
    """Spaces are ▁, and any two neighbours merge if that makes a token, the lowest id first."""
    ids = {piece.replace(" ", "▁"): index for piece, index in ids.items()}
    backend.model = models.BPE(ids, generate_merges(ids), unk_token="<unk>", byte_fallback=True)
    backend.normalizer = normalizers.Replace(" ", "▁")
    # Only for speed: no token has white space after anything else.
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s▁]*[^\s▁]+|[\s▁]+"), "isolated")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )


def sentencepiece_model(tokenizer: PreTrainedTokenizerFast) -> bytes:
    """The same tokenizer as a `tokenizer.model`, from which llama.cpp's converter takes the merges' order."""
    proto, kinds = ModelProto(), ModelProto.SentencePiece
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = proto.trainer_spec.BPE, True
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
    types = dict.fromkeys(tokenizer.all_special_tokens, kinds.CONTROL) | dict.fromkeys(_BYTES, kinds.BYTE)
    types[tokenizer.unk_token] = kinds.UNKNOWN
    for index, piece in enumerate(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))):
        proto.pieces.add(piece=piece, score=-index, type=types.get(piece, kinds.NORMAL))
    return proto.SerializeToString()


def _alphabet(passages: list[str], most: int) -> list[str]:
    """The commonest characters. The trainer's own choice among equally common ones is random."""
    counts = np.zeros(sys.maxunicode + 1, np.int64)
    for start in range(0, len(passages), 1024):
        codes = np.frombuffer("".join(passages[start : start + 1024]).encode("utf-32-le"), "<u4")
        counts += np.bincount(codes, minlength=len(counts))
    order = np.argsort(-counts, kind="stable")
    needed = int(np.searchsorted(counts[order].cumsum(), _ALPHABET_COVERAGE * counts.sum())) + 1
    return [chr(code) for code in order[: min(needed, most)]]
