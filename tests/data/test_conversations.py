"""All of a record reaches its rows, and what is scored is what the model must generate."""

import csv
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from foundry_ext.config.checks import parse_loader
from foundry_ext.data.finetuning.chat import ChatTemplate, set_template_defaults
from foundry_ext.data.loaders import LoaderContext, build_dataloader
from foundry_ext.data.tokenizer_saving import save_tokenizer
from foundry_ext.errors import ConfigError, DataError
from foundry_ext.training.built_ins import build_tokenizer
from tests.support.chats import TEMPLATES, chat_tokenizer, turns, write_records
from tests.support.texts import byte_tokenizer, stacked


def template(turn="{{ m.content }}<|end|>", prompt="", before=""):
    loop = "{% for m in messages %}<|start|>{{ m.role }}:" + turn + "{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}<|start|>assistant:" + prompt + "{% endif %}"


def calling(arguments):
    call = "{% for c in m.tool_calls or [] %}{{ c.function.name }}(" + arguments + "){% endfor %}"
    return template("{{ m.content }}" + call + "<|end|>", before="{{ tools | tojson if tools }}")


def only_for(condition, text):
    return "{% if " + condition + " %}" + text + "{% endif %}"


PLAIN = template()
WHY = only_for("m.role == 'assistant' and loop.last", "<why>{{ m.reasoning_content }}</why>")
REASONS = template(WHY + "{{ m.content }}<|end|>")
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "Hull"}'}}
CALLS = [*turns("a"), {"role": "assistant", "tool_calls": [CALL]}]
ASKED = "<|start|>user:a<|end|><|start|>assistant:"


@pytest.fixture
def rows(tmp_path):
    def shown(record, chat_template=PLAIN, tokenizer=None, path=None, **dataset):
        """Each row's text, with what is scored in brackets."""
        tokenizer = tokenizer or chat_tokenizer(chat_template)
        if "hf_name" not in dataset:
            record = {"messages": record} if isinstance(record, list) else record
            dataset["path"] = str(path or write_records(tmp_path / "a.jsonl", [record]))
        config = {"name": "finetuning", "dataset": {"max_seq_len": 300, **dataset}}
        shown.loader = build_dataloader(config, tokenizer, LoaderContext(1, is_train=False)).dataloader
        batch, texts = stacked(shown.loader), []
        for ids, labels, mask in zip(
            *(batch[key] for key in ("input_ids", "labels", "attention_mask")), strict=True
        ):
            pieces = zip(ids[mask == 1].tolist(), labels.tolist(), strict=False)
            text = "".join(
                ("{}" if label == -100 else "⟦{}⟧").format(tokenizer.decode(id)) for id, label in pieces
            )
            texts.append(text.replace("⟧⟦", ""))
        return texts

    return shown


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def with_last(**keys):
    return [*turns("a"), {"role": "assistant", "content": "b", **keys}]


@pytest.mark.parametrize(
    ("messages", "chat_template", "expected"),
    [
        (turns(parts("a"), parts("Lo", "w.")), PLAIN, [ASKED + "⟦Low.<|end|>⟧"]),
        (turns("a", "b"), template("{{ m.content[0].text }}<|end|>"), [ASKED + "⟦b<|end|>⟧"]),
        *(
            ([*with_last(**unscored), *turns("a", "c")], PLAIN, [ASKED + "b<|end|>" + ASKED + "⟦c<|end|>⟧"])
            for unscored in ({"weight": 0}, {"loss": False}, {"train": False})
        ),
        *(
            (CALLS, calling(arguments), [ASKED + '⟦tide({"port": "Hull"})<|end|>⟧'])
            for arguments in (
                "{{ c.function.arguments | tojson }}",
                "{{ c.function.arguments }}",
                "{{ '' + c.function.arguments }}",
            )
        ),
        (
            [SYSTEM, *turns("a", "b", "c", "d")],
            TEMPLATES["system-moves-to-last-question"],
            ["[Q]Be brief.a[/Q]⟦b<|end|>⟧", "[Q]a[/Q]b<|end|>[Q]Be brief.c[/Q]⟦d<|end|>⟧"],
        ),
        (
            [{"role": "developer", "content": "s"}, {"role": "human", "content": "a"}, with_last()[1]],
            template(only_for("m.role in ['system', 'user', 'assistant']", "{{ m.content }}<|end|>")),
            ["<|start|>system:s<|end|>" + ASKED + "⟦b<|end|>⟧"],
        ),
        (
            with_last(reasoning_content="r") + with_last(reasoning_content="s"),
            REASONS,
            [ASKED + "⟦b<|end|>⟧" + ASKED + "⟦<why>s</why>b<|end|>⟧"],
        ),
        (turns("a", "b"), template(prompt="<why></why>"), [ASKED + "<why></why>⟦b<|end|>⟧"]),
        (
            turns("a", "b", "c", "d"),
            template("{{ m.content }}"),
            ["<|start|>user:a<|start|>assistant:⟦b<|start|>⟧user:c<|start|>assistant:⟦d<|start|>⟧"],
        ),
        (
            turns("a", "b", "c", "d"),
            template("{{ m.content }};").replace("<|start|>", ""),
            ["user:a;assistant:⟦b;</s>⟧", "user:a;assistant:b;user:c;assistant:⟦d;</s>⟧"],
        ),
    ],
)
def test_a_turn_is_scored_from_its_prompt_through_its_stop(rows, messages, chat_template, expected):
    assert rows(messages, chat_template) == expected


@pytest.mark.parametrize(
    ("record", "chat_template", "fault"),
    [
        (turns([{"type": "image"}, *parts("a")], "b"), PLAIN, "message 1: .*parts of type image"),
        (with_last(weight=0.5), PLAIN, "message 2: its weight"),
        (with_last(reasoning_content="r?"), PLAIN, "message 2: .*its reasoning"),
        (
            turns("a", "<why>r?</why>b"),
            template("{{ m.content.split('</why>')[-1] }}<|end|>"),
            "message 2: .*its reasoning",
        ),
        (
            [{"role": "narrator", "content": "a"}, *turns("a", "b")],
            template(only_for("m.role != 'narrator'", "{{ m.content }}<|end|>")),
            "message 1: .*its text.*narrator",
        ),
        (turns("a long one", "b"), template("{{ m.content[:4] }}<|end|>"), "message 1: .*its text"),
        (CALLS, calling(""), "message 2: .*its tool call"),
        ({"messages": with_last(), "tools": [CALL]}, PLAIN, "the tool 'tide'"),
        (turns("a", "b"), template(prompt="<why>"), "message 2: .*prompt ends with '<why>'"),
    ],
)
def test_a_record_that_would_lose_something_is_refused(rows, record, chat_template, fault):
    with pytest.raises(DataError, match=rf"a\.jsonl, line 1.*{fault}"):
        rows(record, chat_template)


ALPACA = {"instruction": "Add these.", "input": "2, 5", "output": "7"}
SHARE_GPT = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"conversations": SHARE_GPT, "system": "s"}, {}, "<|start|>system:s<|end|>" + ASKED + "⟦b<|end|>⟧"),
        (
            {"prompt": turns("a", "b", "a"), "completion": with_last()[1:]},
            {},
            ASKED + "b<|end|>" + ASKED + "⟦b<|end|>⟧",
        ),
        (ALPACA, {}, "<|start|>user:Add these.\n\n2, 5<|end|><|start|>assistant:⟦7<|end|>⟧"),
        (ALPACA, {"chat_template": None}, "<s>Add these.\n\n2, 5\n\n⟦7</s>⟧"),
        (
            {"translation": {"de": "Uhr", "en": "clock"}, "n": "2"},
            {"prompt_field": "{n} in English: {translation.de} ", "response_field": "translation.en"},
            "<s>2 in English: Uhr ⟦clock</s>⟧",
        ),
    ],
)
def test_each_shape_is_read_from_each_kind_of_source(rows, tmp_path, record, settings, expected):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file).writerows([record, cells])
    datasets.Dataset.from_list([record]).save_to_disk(str(tmp_path / "saved"))
    sources = [{"path": tmp_path / name} for name in ("a.parquet", "a.csv")]
    sources += [{}, *({"hf_name": str(tmp_path / name)} for name in ("saved", "a.parquet"))]
    for source in sources:
        assert rows(record, **settings, **source) == [expected]


def test_sharegpts_calls_and_results_become_tool_turns(rows):
    function = json.dumps({"name": "tide", "arguments": {"port": "Hull"}})
    middle = [{"from": "function_call", "value": function}, {"from": "observation", "value": "low"}]
    record = {"conversations": [SHARE_GPT[0], *middle, SHARE_GPT[1]], "tools": '[{"name": "tide"}]'}
    assert rows(record, calling("{{ c.function.arguments | tojson }}")) == [
        '[{"type": "function", "function": {"name": "tide"}}]' + ASKED + '⟦tide({"port": "Hull"})<|end|>⟧'
        "<|start|>tool:low<|end|><|start|>assistant:⟦b<|end|>⟧"
    ]


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_a_calls_arguments_under_another_name_are_not_lost(rows, key):
    call = {"from": "function_call", "value": json.dumps({"name": "tide", key: {"port": "Hull"}})}
    with pytest.raises(DataError, match=f"message 2: a tool call has '{key}'"):
        rows({"conversations": [SHARE_GPT[0], call]}, calling("{{ c.function.arguments | tojson }}"))


def test_a_pairs_system_prompt_is_written_or_left_out_by_choice(rows):
    record = {"system": "s", "prompt": "a", "response": "b"}
    with pytest.raises(DataError, match="no place for its `system`"):
        rows(record)
    assert "s a⟦b" in rows(record, prompt_field="{system} {prompt}")[0]
    assert "s a" not in rows(record, prompt_field="prompt")[0]


def test_alpacas_input_is_not_left_out_by_naming_its_instruction(rows):
    with pytest.raises(DataError, match="would leave its `input` out"):
        rows(ALPACA, prompt_field="instruction", response_field="output")
    with pytest.raises(DataError, match="would leave its `context` out"):
        rows({"Instruction": "a", "context": "b", "response": "c"}, prompt_field="Instruction")


@pytest.mark.parametrize("prefixing", ["normalizer", "pre_tokenizer"])
def test_no_space_comes_between_a_prompt_and_its_response(rows, prefixing):
    backend = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(["</s>", *"▁\n:tideclok"])}, [])
    )
    if prefixing == "normalizer":
        backend.normalizer = normalizers.Prepend("▁")
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert rows({"prompt": "tide:\n", "response": "clock"}, tokenizer=tokenizer) == ["▁tide:\n⟦clock</s>⟧"]


def test_templates_are_read_from_files_and_saved(rows, tmp_path):
    chat_tokenizer().save_pretrained(folder := tmp_path / "tokenizer")
    (tmp_path / "mine.jinja").write_text(PLAIN, "utf-8-sig")
    given = {"name": str(folder), "kwargs": {"chat_template": str(tmp_path / "mine.jinja")}}
    assert rows(turns("a", "b"), tokenizer=build_tokenizer(given)) == [ASKED + "⟦b<|end|>⟧"]
    with pytest.raises(ConfigError, match="neither a template nor a readable file"):
        build_tokenizer({"name": str(folder), "kwargs": {"chat_template": "absent.jinja"}})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(calling("{{ c.function.arguments }}"))
    save_tokenizer(build_tokenizer({"name": str(folder)}), tmp_path / "out")
    tools = [{"name": "tide"}]
    (row,) = rows(
        {"messages": CALLS, "tools": tools}, tokenizer=build_tokenizer({"name": str(tmp_path / "out")})
    )
    assert row.startswith(json.dumps(tools) + ASKED + "⟦tide(")


def test_a_stop_is_a_token_that_ends_answers_and_is_within_none(rows):
    tokenizer = chat_tokenizer("last-turn-ends-otherwise")
    for answer, stops in (("d", {"<|end|>", "</s>"}), ("d<|end|>e", {"</s>"})):
        rows(turns("a", "b", "c", answer), tokenizer=tokenizer)
        assert set(tokenizer.convert_ids_to_tokens(rows.loader.dataset.examples.stop_ids())) == stops


def test_a_templates_defaults_render_as_its_variables_did():
    tokenizer, variables = byte_tokenizer(), {"day": "it's 1\n", "think": False}
    tokenizer.chat_template = "\n  {% if think is false %}{{ day }}{% endif %}" + PLAIN
    expected = tokenizer.apply_chat_template(turns("a"), tokenize=False, **variables)
    set_template_defaults(tokenizer, variables)
    assert tokenizer.apply_chat_template(turns("a"), tokenize=False) == expected
    assert "it's" not in tokenizer.apply_chat_template(turns("a"), tokenize=False, think=True)


@pytest.mark.parametrize("answer", ["<why></why>clock", "<why>a tide</why> clock", "clock"])
def test_an_answers_content_has_no_markup(answer):
    assert ChatTemplate(chat_tokenizer(REASONS), {}).content_of(answer) == "clock"


@pytest.mark.parametrize(
    ("keys", "is_ours"),
    [
        ({"split": "train", "packing_ratio": 3, "target_responses": "all"}, True),
        ({"target_responses": "last"}, False),
        ({"preprocessing_fn": "a:b"}, False),
    ],
)
def test_foundry_reads_a_hub_dataset_only_for_its_own_keys(keys, is_ours):
    loader = parse_loader({"name": "finetuning", "dataset": {"hf_name": "a/b", **keys}})
    assert (loader.options is not None) == is_ours
