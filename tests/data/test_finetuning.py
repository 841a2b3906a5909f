import csv
import itertools
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers

from foundry_ext import train
from foundry_ext.cli import main
from foundry_ext.config.checks import parse_loader
from foundry_ext.data.finetuning.rows import pack
from foundry_ext.data.loaders import LoaderContext, build_dataloader
from foundry_ext.errors import ConfigError, DataError
from foundry_ext.evaluation.answers import pairs_in
from tests.support.chats import TEMPLATES, chat_tokenizer, turns, write_records
from tests.support.runs import read_metrics, step_metrics, tiny_config
from tests.support.texts import EOS, FIRST_WORD, numbered, same_rows, stacked, word_tokenizer
from tests.support.tokenizers import tiny_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
# Keys are sorted, as pyarrow sorts them when it infers a type.
CALL = {"function": {"arguments": {"city": "Oslo"}, "name": "weather"}, "type": "function"}
WITH_TOOLS = {
    "tools": [{"function": {"description": "Tells it.", "name": "weather"}, "type": "function"}],
    "messages": [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "wet"},
        {"role": "assistant", "content": "Yes."},
    ],
}


def loader(path, tokenizer=None, batch_size=1, context=None, **dataset):
    config = {"name": "finetuning", "dataset": {"path": str(path), "max_seq_len": 256, **dataset}}
    context = LoaderContext(batch_size, **{"is_train": False, **(context or {})})
    return build_dataloader(parse_loader(config), tokenizer or word_tokenizer(), context).dataloader


def examples_in(rows):
    """The input ids and the labels of each example of a decoder's rows that is scored."""
    numbers = rows.get("sequence_id", rows["attention_mask"] - 1)
    return [
        (ids[own == number].tolist(), labels[own == number].tolist())
        for ids, labels, own in zip(rows["input_ids"], rows["labels"], numbers, strict=True)
        for number in range(own.max() + 1)
        if (labels != -100).any()
    ]


def scored_texts(labels, tokenizer):
    runs = itertools.groupby(labels, lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_scored, run in runs if is_scored]


@pytest.fixture
def pairs(tmp_path):
    """Each opens with a word of its own."""
    rng = random.Random(0)
    records = [
        {"prompt": numbered(n, n + rng.randint(1, 6)), "response": numbered(0, rng.randint(1, 9))}
        for n in range(61)
    ]
    return write_records(tmp_path / "pairs.jsonl", records)


def test_a_pair_is_scored_on_its_response_and_eos(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"id": 3, "q": "w1 w2", "a": "w3", "messages": "unused"}])
    fields = {"prompt_field": "q", "response_field": "a", "max_seq_len": 6}
    (causal,) = loader(path, **fields)
    assert {name: values.tolist() for name, values in causal.items()} == {
        "input_ids": [[7, 8, 9, EOS, 0, 0]],
        "labels": [[-100, -100, 9, EOS, -100, -100]],
        "attention_mask": [[1, 1, 1, 1, 0, 0]],
    }
    (t5,) = loader(path, context={"is_encoder_decoder": True}, **fields)
    assert t5["input_ids"].tolist() == [[7, 8, 0, 0, 0, 0]] and t5["attention_mask"].sum() == 2
    assert t5["labels"].tolist() == [[9, EOS, -100, -100, -100, -100]]


@pytest.mark.parametrize("template", sorted(TEMPLATES.keys() - {"system-moves-to-last-question"}))
def test_a_conversation_is_its_templates_tokens_and_every_answer_is_scored(tmp_path, template):
    tokenizer, messages = (
        chat_tokenizer(template),
        [SYSTEM, *turns("a\r\nfox?", "the fox", "the fox", "fox?\n")],
    )
    path = write_records(tmp_path / "a.jsonl", [{"messages": messages, "source": "x"}])
    ((ids, labels),) = examples_in(stacked(loader(path, tokenizer)))
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False)
    endings = {"last-turn-ends-otherwise": ("<|end|>", "</s>"), "no-end-of-turn": ("\n<|start|>", "\n</s>")}
    first, last = endings.get(template, ["<|end|>"] * 2)
    header = "<|start|>assistant\n" * (template == "no-generation-prompt")  # which the model must then write
    assert scored_texts(labels, tokenizer) == [f"{header}the fox{first}", f"{header}fox?\n{last}"]
    assert all(label in (-100, index) for index, label in zip(ids, labels, strict=True))


def test_tool_calls_are_scored_and_results_are_not_in_any_format(tmp_path):
    tokenizer = chat_tokenizer()
    records = [WITH_TOOLS, {"tools": None, "messages": turns("a", "b")}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        cells = [[json.dumps(value) if value else "" for value in record.values()] for record in records]
        csv.writer(file).writerows([WITH_TOOLS, *cells])
    files = write_records(tmp_path / "a.jsonl", records), tmp_path / "a.parquet", tmp_path / "a.csv"
    first, *others = (stacked(loader(path, tokenizer, max_seq_len=512)) for path in files)
    assert all(same_rows(first, other) for other in others)
    ids, labels = examples_in(first)[0]
    assert "Tells it." in tokenizer.decode(ids)
    call = f"<call>{json.dumps(CALL['function'])}</call><|end|>"
    assert scored_texts(labels, tokenizer) == [call, "Yes.<|end|>"]


def test_a_table_may_hold_both_kinds_of_record(tmp_path):
    records = [{"prompt": "a", "response": "b", "messages": None}, {"messages": turns("c", "d")}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([records[0], ["a", "b", ""], ["", "", json.dumps(turns("c", "d"))]])
    tokenizer = chat_tokenizer()
    for path in write_records(tmp_path / "a.jsonl", records), tmp_path / "a.parquet", tmp_path / "a.csv":
        examples = examples_in(stacked(loader(path, tokenizer)))
        assert [scored_texts(labels, tokenizer) for _, labels in examples] == [["b</s>"], ["d<|end|>"]]


def test_the_usual_roles_are_known_in_any_case_and_others_are_kept(tmp_path):
    tokenizer, messages = chat_tokenizer(), [{"role": "Narrator", "content": "Once"}, *turns("a", "b")]
    written = [message | {"role": message["role"].title()} for message in messages]
    path = write_records(tmp_path / "a.jsonl", [{"messages": written}])
    assert examples_in(stacked(loader(path, tokenizer)))[0][0] == tokenizer.apply_chat_template(
        messages, return_dict=False
    )


def test_an_encoder_decoder_gets_an_example_for_each_answer(tmp_path):
    tokenizer, messages = chat_tokenizer(), turns("a", "b", "c", "d")
    path = write_records(tmp_path / "a.jsonl", [{"messages": messages}])
    rows = stacked(loader(path, tokenizer, context={"is_encoder_decoder": True}))
    for row, (count, answer) in enumerate([(1, "b<|end|>"), (3, "d<|end|>")]):
        prompt = tokenizer.apply_chat_template(
            messages[:count], add_generation_prompt=True, return_dict=False
        )
        assert rows["input_ids"][row][rows["attention_mask"][row] == 1].tolist() == prompt
        assert scored_texts(rows["labels"][row].tolist(), tokenizer) == [answer]


def test_another_template_or_variable_is_not_served_from_the_cache(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"messages": turns("a", "b")}])
    dated = chat_tokenizer("{{ day }}" + TEMPLATES["chatml"])
    loaders = [loader(path, chat_tokenizer(name)) for name in ("chatml", "with-bos")]
    loaders += [loader(path, dated, chat_template_kwargs={"day": day}) for day in (1, 2)]
    assert len({each.fingerprint for each in loaders}) == 4


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a"}, "no field 'response'.*dataset.response_field"),
        ({"prompt": "a", "response": None}, "'response' holds null"),
        ({"prompt": ["a"], "response": "b"}, "'prompt' holds a value of type list"),
        ("a string", "expected an object"),
        ({"messages": "hello"}, "not valid JSON"),
        ({"messages": [{"speaker": "human", "text": "a"}]}, "message 1: expected an object such as"),
        ({"messages": turns("a")}, "needs a turn with the role `assistant`"),
        ({"messages": turns("a", 7)}, "message 2: 'content' holds a value of type int"),
        ({"messages": turns("refused", "b")}, "chat template refuses it.*no such question"),
        (WITH_TOOLS, "message 2: the chat template leaves its tool call out"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, record, message):
    check = "{% if m.content == 'refused' %}{{ raise_exception('no such question') }}{% endif %}"
    tokenizer = chat_tokenizer("{% for m in messages %}" + check + "{{ m.content }}<|end|>{% endfor %}")
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}, record])
    with pytest.raises(DataError, match=rf"a\.jsonl, line 2.*{message}"):
        loader(path, tokenizer)


def test_what_cannot_work_is_refused(tmp_path, pairs):
    with pytest.raises(ConfigError, match=r"tokenizer\.kwargs\.chat_template"):
        loader(write_records(tmp_path / "a.jsonl", [{"messages": turns("a", "b")}]))
    with pytest.raises(ConfigError, match="target_responses"):
        loader(pairs, target_responses="last")
    with pytest.raises(DataError, match="smaller than one batch of 64: its 61 examples fill 61 rows"):
        loader(pairs, batch_size=64, context={"is_train": True})


def test_the_tokenizers_own_token_ids_are_accepted_and_no_others(pairs):
    assert same_rows(stacked(loader(pairs, eos_token_id=EOS)), stacked(loader(pairs)))
    for token in ("eos_token", "bos_token"):
        with pytest.raises(ConfigError, match=rf"tokenizer\.kwargs\.{token}"):
            loader(pairs, **{f"{token}_id": EOS + 1})


def test_long_and_empty_examples_are_counted(tmp_path):
    sizes = [(2, 1), (3, 9), (8, 1), (1, 0)]
    records = [{"prompt": numbered(0, asked), "response": numbered(0, told)} for asked, told in sizes]
    with pytest.warns(UserWarning) as caught:
        rows = stacked(loader(write_records(tmp_path / "a.jsonl", records), max_seq_len=8))
    assert rows["attention_mask"].sum(1).tolist() == [4, 8]
    empty, long = (str(warning.message) for warning in caught)
    assert "line 4: the response is empty" in empty
    assert "2 of 3 examples are longer" in long and "1 are cut short, and 1 are left out" in long


@pytest.mark.parametrize("longest_response", [2, 9, 30])
def test_an_encoder_decoders_packed_rows_hold_each_pair_once(tmp_path, longest_response):
    sizes = np.random.default_rng(0).integers(1, [9, longest_response], (200, 2))
    records = [
        {"prompt": numbered(n % 9, asked), "response": numbered(n % 7, told)}
        for n, (asked, told) in enumerate(sizes)
    ]
    path, context = write_records(tmp_path / "a.jsonl", records), {"is_encoder_decoder": True}
    packed, padded = (
        stacked(loader(path, context=context, max_seq_len=64, packing=each)) for each in (True, False)
    )
    assert sorted(pairs_in(packed, is_causal=False)) == sorted(pairs_in(padded, is_causal=False))
    assert len(packed["labels"]) <= len(padded["labels"]) / 3


def test_packing_is_tight():
    lengths = np.random.default_rng(0).integers(1, 300, 2000)
    filled = np.bincount(pack(lengths, 512), lengths)
    assert filled.max() <= 512 and filled.mean() > 0.99 * 512


@pytest.mark.parametrize("packing", [{}, {"packing": True}, {"packing_ratio": 3}])
def test_each_example_comes_once_on_any_layout(pairs, packing):
    expected = sorted(examples_in(stacked(loader(pairs, max_seq_len=32))))
    assert [ids[0] for ids, _ in expected] == list(range(FIRST_WORD, FIRST_WORD + 61))
    ranks = [
        loader(pairs, None, 4, {"data_rank": rank, "data_size": 3}, max_seq_len=32, **packing)
        for rank in range(3)
    ]
    rows = stacked(itertools.chain(*ranks))
    assert sorted(examples_in(rows)) == expected
    assert len(rows["labels"]) == (24 if packing else 72)


def test_a_packed_run_resumes_on_another_layout_and_holds_examples_out(pairs):
    settings = {"max_seq_len": 32, "packing": True, "eval_fraction": 0.2}
    whole = loader(pairs, None, 4, {"is_train": True}, **settings)
    first, second = list(whole), list(whole)
    assert not same_rows(stacked(first), stacked(second))
    for rank in range(2):
        resumed = loader(pairs, None, 2, {"is_train": True, "data_rank": rank, "data_size": 2}, **settings)
        resumed.seek(1, 4)
        own = ({name: rows[2 * rank :][:2] for name, rows in batch.items()} for batch in second[1:])
        assert same_rows(stacked(resumed), stacked(own))
    trained, held_out = (
        {ids[0] - FIRST_WORD for ids, _ in examples_in(stacked(loader(pairs, use_held_out=use, **settings)))}
        for use in (False, True)
    )
    assert (trained, held_out) == (set(range(49)), set(range(49, 61)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "packing"), [("t5", False), ("t5", True), ("llama", True), ("gemma", True)]
)
def test_a_run_has_the_loss_of_plain_transformers_on_one_pair_at_a_time(tmp_path, capsys, family, packing):
    records = [{"prompt": f"say {count}:", "response": "ab" * count} for count in range(1, 9)]
    dataset = {"path": str(write_records(tmp_path / "a.jsonl", records)), "packing": packing}
    dataset["max_seq_len"] = 40
    block = {"name": "finetuning", "dataset": dataset, "drop_last": False}
    config = tiny_config(family, tmp_path, train_loader=block, eval_loader=block, max_duration="1ba")
    config |= {
        "global_train_batch_size": (3 if family == "t5" else 4) if packing else 8,
        "device_train_microbatch_size": 1,
        "precision": "fp32",
    }
    config["optimizer"] |= {"lr": 1e-12, "weight_decay": 0}
    config["model"]["config_overrides"] = (
        {"dropout_rate": 0} if family == "t5" else {"initializer_range": 0.3}
    )
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    if family == "t5":
        assert not main(["prepare", str(tmp_path / "run.yaml")]) and not main(
            ["check", str(tmp_path / "run.yaml")]
        )
        assert "Example target  ab</s>" in capsys.readouterr().out
    train(config)

    kind = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    model, tokenizer = (
        kind.from_pretrained(tmp_path / "run/hf", attn_implementation="eager"),
        tiny_tokenizer(),
    )
    total = count = 0
    for record in records:
        ids, labels = tokenizer(record["prompt"]).input_ids, [*tokenizer(record["response"]).input_ids, EOS]
        inputs = (ids, labels) if family == "t5" else (ids + labels, [-100] * len(ids) + labels)
        loss = model(input_ids=torch.tensor([inputs[0]]), labels=torch.tensor([inputs[1]])).loss.item()
        total, count = total + loss * len(labels), count + len(labels)
    assert step_metrics(tmp_path / "run", "cross_entropy") == pytest.approx([total / count], abs=1e-4)
    assert read_metrics(tmp_path / "run")[-1]["eval_cross_entropy"] == pytest.approx(total / count, abs=1e-4)
