import collections
import itertools
import logging
import random
import re

import numpy as np
import pytest

from foundry_ext import adapt_tokenizer_for_denoising
from foundry_ext.config.loaders import DenoiserOptions
from foundry_ext.data.objectives.denoising import Denoising
from foundry_ext.data.randomness import draw, make_key
from foundry_ext.errors import ConfigError
from tests.support.texts import (
    EOS,
    FIRST_WORD,
    PAD,
    SENTINELS,
    byte_tokenizer,
    loader_of,
    numbered,
    prefixing_tokenizer,
    stacked,
    word_tokenizer,
    write_jsonl,
)

SENTINEL_IDS = word_tokenizer().convert_tokens_to_ids(SENTINELS)
NLU, NLG, S2S = 3, 4, 5


def objective(max_seq_len, decoder_only=False, tokenizer=None, **mixture):
    tokenizer = word_tokenizer() if tokenizer is None else tokenizer
    return Denoising(DenoiserOptions(**mixture), tokenizer, max_seq_len, decoder_only)


def corrupt(denoising, task=0, count=4, seed=0):
    chunks = np.tile(np.arange(denoising.chunk_lengths[task]) + FIRST_WORD, (count, 1))
    return chunks, denoising.rows(task, chunks, draw(make_key(seed), np.arange(count)))


def inputs_and_targets(rows, decoder_only=False):
    mask = rows.get("attention_mask", np.ones_like(rows["input_ids"]))
    for ids, labels, shown in zip(*map(np.asarray, (rows["input_ids"], rows["labels"], mask)), strict=True):
        assert (ids[shown == 0] == PAD).all() and (np.diff(shown) <= 0).all()
        scored = labels != -100
        if decoder_only:
            assert (ids[scored] == labels[scored]).all() and shown[scored].all()
            shown = shown * ~scored
        yield ids[shown == 1].tolist(), labels[scored].tolist()


def rebuild(inputs, targets):
    """The original tokens and the hidden spans, from an example without its prefix and its input's EOS."""
    assert targets[-1] == EOS
    used = [token for token in inputs if token >= SENTINEL_IDS[-1]]
    assert used == [token for token in targets if token >= SENTINEL_IDS[-1]] == SENTINEL_IDS[: len(used)]
    if not used:
        return inputs + targets[:-1], [targets[:-1]]
    spans = {}
    for token in targets[:-1]:
        if token >= SENTINEL_IDS[-1]:
            span = spans[token] = []
        else:
            span.append(token)
    assert all(spans.values()) and not any(a in spans and b in spans for a, b in itertools.pairwise(inputs))
    return [each for token in inputs for each in spans.get(token, [token])], list(spans.values())


@pytest.mark.parametrize(("length", "raw", "targets"), [(128, 141, 29), (512, 568, 114), (1024, 1137, 229)])
def test_t5s_span_corruption_fills_the_input_exactly(book, length, raw, targets):
    batch = next(iter(loader_of({"path": book, "max_seq_len": length}, is_encoder_decoder=True)))
    assert {name: tuple(values.shape) for name, values in batch.items()} == {
        "input_ids": (4, length),
        "labels": (4, targets),
    }
    for inputs, labels in inputs_and_targets(batch):
        assert inputs[-1] == EOS and len(labels) == targets
        assert len(rebuild(inputs[:-1], labels)[0]) == raw


@pytest.mark.parametrize("seed", range(40))
def test_inputs_and_targets_rebuild_the_text_at_the_asked_density_and_span(seed):
    rng = random.Random(seed)
    span, density = rng.choice([(rng.uniform(1, 12), rng.uniform(0.05, 0.5)), (rng.uniform(5, 70), 0.8)])
    length, decoder_only, context_eos = rng.randint(12, 200), rng.random() < 0.5, rng.random() < 0.5
    trailing = rng.choice([0.1, 0.25, 0.7, 1.0])
    denoising = objective(
        length,
        decoder_only,
        span_mean_lengths_and_ratios=[span, density],
        sequence_mask_ratios=trailing,
        prefixes=["[NLU]", "[S2S]"],
        context_eos=context_eos,
    )
    for task, (prefix, ratio) in enumerate([(NLU, density), (S2S, trailing)]):
        chunks, rows = corrupt(denoising, task, seed=seed)
        assert rows["input_ids"].shape[1] == length >= rows["labels"].shape[1]
        for chunk, (inputs, targets) in zip(chunks, inputs_and_targets(rows, decoder_only), strict=True):
            filled = len(inputs) + len(targets) if decoder_only else max(len(inputs), len(targets))
            assert filled >= length - 2
            assert inputs.pop(0) == prefix
            if context_eos or not decoder_only:
                assert inputs.pop() == EOS
            tokens, spans = rebuild(inputs, targets)
            hidden = sum(map(len, spans))
            assert tokens == chunk.tolist()
            assert abs(hidden - ratio * len(chunk)) <= 1
            assert len(spans) == 1 if task else abs(len(spans) - hidden / span) < 1


def test_every_placing_of_the_spans_is_equally_likely():
    denoising = objective(8, span_mean_lengths_and_ratios=[2, 0.45])
    assert denoising.chunk_lengths == [9]
    _, rows = corrupt(denoising, count=12_000)
    counts = collections.Counter(map(tuple, rows["input_ids"].tolist()))
    assert len(counts) == 4 * 3  # 5 kept tokens and 4 hidden ones, each in two runs
    assert all(abs(count - 1000) < 4 * 1000**0.5 for count in counts.values())


@pytest.mark.parametrize(("length", "pair", "needed"), [(2048, [3, 0.15], 114), (512, [3, 0.5], 128)])
def test_an_explicit_denoiser_that_would_run_out_of_sentinels_is_refused(length, pair, needed):
    with pytest.raises(ConfigError, match=f"needs {needed} sentinels, and the tokenizer has 100") as caught:
        objective(length, span_mean_lengths_and_ratios=[pair])
    lower, longer, raw = map(int, re.findall(r"to:? (\d+)", str(caught.value)))
    objective(lower, span_mean_lengths_and_ratios=[pair])
    objective(length, span_mean_lengths_and_ratios=[longer, pair[1]])
    objective(length, span_mean_lengths_and_ratios=[pair], truncate_raw_tokens_to=raw)


def test_the_default_denoiser_takes_shorter_chunks_when_sentinels_would_run_out():
    with pytest.warns(UserWarning, match="114 sentinels"):
        chunks, rows = corrupt(objective(2048))
    inputs, targets = next(inputs_and_targets(rows))
    tokens, spans = rebuild(inputs[:-1], targets)
    assert (tokens, len(spans)) == (chunks[0].tolist(), 100)


@pytest.mark.parametrize("decoder_only", [False, True])
def test_ul2_at_512_has_its_seven_denoisers_one_shape_and_loses_no_text(book, decoder_only):
    dataset = {"path": book, "max_seq_len": 512}
    loader = loader_of(dataset, 1, mixture={"preset": "ul2"}, is_encoder_decoder=not decoder_only)
    expected = [(NLU, 3, 0.15), (NLU, 8, 0.15), (NLG, 3, 0.5), (NLG, 8, 0.5), (NLG, 64, 0.15), (NLG, 64, 0.5)]
    tasks_of_first_word = set()
    for _ in range(4):
        seen, tasks = [], collections.Counter()
        for inputs, targets in inputs_and_targets(stacked(loader), decoder_only):
            tokens, spans = rebuild(inputs[1 : None if decoder_only else -1], targets)
            hidden = sum(map(len, spans))
            (task,) = [
                (prefix, span, density)
                for prefix, span, density in [*expected, (S2S, hidden, 0.25)]
                if prefix == inputs[0]
                and abs(hidden - density * len(tokens)) <= 0.5
                and abs(len(spans) - hidden / span) <= 0.5
            ]
            tasks[task] += 1
            seen += tokens
            if tokens[0] == FIRST_WORD:
                tasks_of_first_word.add(task)
        assert len(tasks) == 7 and max(tasks.values()) - min(tasks.values()) <= 1
        assert sorted(seen) == list(range(FIRST_WORD, FIRST_WORD + len(seen))) and len(seen) > 19_000
    assert len(tasks_of_first_word) > 1, "a passage meets other denoisers in other epochs"


def test_weights_set_the_shares_of_the_denoisers(book):
    mixture = {
        "span_mean_lengths_and_ratios": [[3, 0.15], [8, 0.5]],
        "sequence_mask_ratios": [0.25],
        "weights": [0.7, 0, 0.3],
        "prefixes": ["[NLU]", "[NLG]", None],
    }
    first = stacked(loader_of({"path": book, "max_seq_len": 16}, mixture=mixture))["input_ids"][:, 0]
    assert (first == NLU).float().mean() == pytest.approx(0.7, abs=0.005)
    assert not (first == NLG).any()


def test_documents_of_a_few_tokens_are_joined_first(tmp_path):
    texts = [numbered(0, 1), numbered(1, 3), numbered(3, 23)]
    path = write_jsonl(tmp_path / "a.jsonl", texts * 6)
    dataset = {"path": path, "max_seq_len": 128}
    ((inputs, targets),) = inputs_and_targets(stacked(loader_of(dataset, 1, is_encoder_decoder=True)))
    joined = word_tokenizer()(" </s> ".join(texts * 6)).input_ids
    assert rebuild(inputs[:-1], targets)[0] == joined[:141]


def test_the_keys_of_foundry_0_6(book, caplog):
    spans = {"span_mean_lengths_and_ratios": [[3, 0.15], [8, 0.5]], "sequence_mask_ratios": 0.05}
    assert objective(128, **spans, truncate_raw_tokens_to="max").chunk_lengths == [141, 226, 134]
    assert objective(128, **spans, truncate_raw_tokens_to="min").chunk_lengths == [141, 141, 134]
    assert objective(128, **spans, truncate_raw_tokens_to=50).chunk_lengths == [50, 50, 50]
    assert corrupt(objective(128, preset="ul2", prefix_function=None))[1]["input_ids"][0, 0] == FIRST_WORD
    with caplog.at_level(logging.INFO, "foundry_ext"):
        mixture = {**spans, "allow_pad_trimming": True, "context_eos": False, "decoder_only_format": False}
        loader_of({"path": book, "max_seq_len": 128}, mixture=mixture, is_encoder_decoder=True)
    assert "allow_pad_trimming isn't needed" in caplog.text and "context_eos" in caplog.text


def test_a_decoder_only_row_starts_with_bos_where_the_tokenizer_adds_one():
    tokenizer = prefixing_tokenizer()
    adapt_tokenizer_for_denoising(tokenizer)
    assert corrupt(objective(32, True, tokenizer))[1]["input_ids"][0, 0] == tokenizer.bos_token_id


def test_the_t5gemma2_preset_has_its_five_denoisers_and_gemmas_bos():
    tokenizer = prefixing_tokenizer()
    adapt_tokenizer_for_denoising(tokenizer)
    mixture = objective(512, False, tokenizer, preset="t5gemma2")
    denoisers = [(each.denoiser.mean_span, each.denoiser.density) for each in mixture.corruptions]
    assert denoisers == [(3, 0.15), (12, 0.5), (32, 0.15), (32, 0.5), (None, 0.75)]
    assert mixture.weights == [1, 1, 1, 1, 4]
    assert corrupt(mixture)[1]["input_ids"][0, 0] == tokenizer.bos_token_id


def test_settings_that_cannot_work_say_why(book):
    with pytest.raises(ConfigError, match="adapt_vocab_for_denoising"):
        objective(128, tokenizer=byte_tokenizer())
    with pytest.raises(ConfigError, match="too short"):
        objective(3, True)
    with pytest.raises(ConfigError, match="keep its spans apart"):
        objective(64, span_mean_lengths_and_ratios=[1, 0.9])
    with pytest.raises(ConfigError, match="decoder_only_format must be true"):
        loader_of({"path": book, "max_seq_len": 32}, mixture={"decoder_only_format": False})
