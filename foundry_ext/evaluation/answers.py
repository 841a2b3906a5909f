"""Answer held-out prompts, and score the answers by exact match and ROUGE."""

import itertools
import json
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import regex
from composer.models import HuggingFaceModel
from torch import Tensor
from torchmetrics.functional.text import rouge_score
from transformers import PreTrainedTokenizerBase

from foundry_ext.checkpoint.live_run import base_model
from foundry_ext.data.finetuning.chat import ChatTemplate
from foundry_ext.evaluation.decoding import Decoder, Tokens, end_ids, position_limit, rounded_width
from foundry_ext.evaluation.progress import with_progress
from foundry_ext.evaluation.text import decode, special_ids
from foundry_ext.ops.loss.terms import IGNORE_INDEX
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import Runtime

_ROUGE = ("rouge1", "rouge2", "rougeL")
METRICS = ("exact_match", *_ROUGE)
# ROUGE's usual words are runs of a-z and 0-9, which would score most languages zero. These are the same on
# ASCII. In a script that is written without spaces, each character is a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+")


class Pair(NamedTuple):
    prompt: Tokens
    response: Tokens


class Answer(NamedTuple):
    prompt: str
    reference: str
    prediction: str
    cut_short: bool  # whether the prediction reached the length limit


def pairs_in(batch: Mapping[str, Tensor], is_causal: bool) -> Iterator[Pair]:
    """The examples in a `finetuning` batch. A conversation's response is its last assistant turn."""
    columns = {name: values.numpy() for name, values in batch.items()}
    for row, (inputs, labels) in enumerate(zip(columns["input_ids"], columns["labels"], strict=True)):
        real = (
            columns["attention_mask"][row] != 0 if "attention_mask" in columns else np.ones(len(inputs), bool)
        )
        scored = labels != IGNORE_INDEX
        examples = columns["sequence_id"][row] if "sequence_id" in columns else np.zeros(len(inputs), int)
        if not is_causal:
            of_label = columns.get("decoder_sequence_id", np.zeros_like(columns["labels"]))[row]
            for example in dict.fromkeys(of_label[scored].tolist()):
                prompt, response = (
                    inputs[real & (examples == example)],
                    labels[scored & (of_label == example)],
                )
                yield Pair(prompt.tolist(), response.tolist())
            continue
        for example in dict.fromkeys(examples[scored].tolist()):
            own = real & (examples == example)
            end = np.flatnonzero(scored[own])[-1] + 1
            start = max(np.flatnonzero(~scored[own][:end]), default=0) + 1
            yield Pair(inputs[own][:start].tolist(), inputs[own][start:end].tolist())


def gather_pairs(by_batch: list[list[Pair]], runtime: Runtime, ranks: Ranks) -> list[Pair]:
    """All ranks' pairs in the loader's order. Ranks that split one model have read the same ones."""
    slices = dict(ranks.gather((runtime.data_rank, by_batch)))
    batches = itertools.zip_longest(*(slices[rank] for rank in sorted(slices)), fillvalue=())
    return [pair for batch in batches for part in batch for pair in part]


def answer_prompts(
    model: HuggingFaceModel,
    tokenizer: PreTrainedTokenizerBase,
    runtime: Runtime,
    ranks: Ranks,
    pairs: Sequence[Pair],
    batch_size: int,
    max_new_tokens: int | None,
    num_beams: int = 1,
) -> list[Answer]:
    """The answers, in the order of `pairs`. Every rank passes all pairs, and gets all answers."""
    special = special_ids(tokenizer) - {tokenizer.unk_token_id}
    # A chat template's turns may end with a token that no config names.
    ends = end_ids(base_model(model), tokenizer) | ({pair.response[-1] for pair in pairs} & special)
    template = ChatTemplate(tokenizer, {})
    limit = max_new_tokens or 2 * max(len(pair.response) for pair in pairs)
    made = _generate_all(Decoder(model, runtime, ends, num_beams), ranks, pairs, batch_size, limit)

    def text(tokens: Tokens, hidden: set[int | None]) -> str:
        answer = decode(tokenizer, [token for token in tokens if token not in hidden]).strip()
        return template.content_of(answer) if tokenizer.chat_template else answer

    # What the tokenizer can't spell stays in the reference as <unk>, which no prediction can match.
    return [
        Answer(
            decode(tokenizer, pair.prompt),
            text(pair.response, {*ends}),
            text(made[index], {*ends, tokenizer.unk_token_id, tokenizer.pad_token_id}),
            cut_short=made[index][-1] not in ends,
        )
        for index, pair in enumerate(pairs)
    ]


def _generate_all(
    decoder: Decoder, ranks: Ranks, pairs: Sequence[Pair], batch_size: int, limit: int
) -> dict[int, Tokens]:
    """By each pair's index, up to `limit` tokens, or as many as the model has positions for."""
    runtime, config = decoder.runtime, decoder.model.config
    prompts = [pair.prompt for pair in pairs]
    longest = max(map(len, prompts))
    # Rows may be longer than a model's stated limit, where it has rotary positions and the user asks.
    longest_pair = max(len(pair.prompt) + len(pair.response) for pair in pairs)
    positions = max(position_limit(config) or longest + limit, longest_pair)
    if config.is_encoder_decoder:
        widths = rounded_width(longest), rounded_width(limit)
    else:
        widths = min(rounded_width(longest + limit), positions), 0

    # Prompts go together only if they have the same room, so that a long one cuts no other's answer short.
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    size, rounds = batch_size * runtime.data_size, []
    for room, group in itertools.groupby(order, lambda index: min(limit, positions - len(prompts[index]))):
        indices = list(group)
        rounds += [(room, indices[start : start + size]) for start in range(0, len(indices), size)]

    made: dict[int, Tokens] = {}
    for room, indices in with_progress(rounds, len(rounds), "Generating"):
        own = indices[runtime.data_rank * batch_size :][:batch_size]
        # A rank with nothing left still takes part, since the others may need its shards.
        batch = [prompts[index] for index in own or indices[-1:]]
        if runtime.generates_with_cache:
            outputs = decoder.generate(batch, room)
        else:
            batch += batch[-1:] * (batch_size - len(batch))
            outputs = decoder.generate_without_cache(batch, room, widths)
        made.update(zip(own, outputs, strict=False))
    return {index: tokens for part in ranks.gather(made) for index, tokens in part.items()}


def score_answer(prediction: str, reference: str) -> dict[str, float]:
    """ROUGE is the F-measure, without stemming."""
    prediction, reference = (unicodedata.normalize("NFC", text) for text in (prediction, reference))
    rouge = rouge_score(
        prediction, reference, normalizer=str.lower, tokenizer=_WORD.findall, rouge_keys=_ROUGE
    )
    return {
        "exact_match": float(prediction == reference),
        **{k: float(rouge[f"{k}_fmeasure"]) for k in _ROUGE},
    }


def score_answers(answers: Sequence[Answer]) -> tuple[dict[str, float], bytes]:
    """The mean of each metric, and the predictions as JSON Lines."""
    scores = [score_answer(answer.prediction, answer.reference) for answer in answers]
    lines = (
        json.dumps(answer._asdict() | {name: round(own[name], 6) for name in own}, ensure_ascii=False) + "\n"
        for answer, own in zip(answers, scores, strict=True)
    )
    means = {name: math.fsum(own[name] for own in scores) / len(scores) for name in METRICS}
    return means, "".join(lines).encode()
