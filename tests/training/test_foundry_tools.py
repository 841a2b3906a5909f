"""Foundry's generate callback and its in-context evaluation, with our wrappers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from foundry_ext import train
from tests.support.runs import FAMILIES, read_metrics, tiny_config
from tests.support.stand_ins import saved_questions

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
def test_the_generate_callback_gives_what_plain_transformers_does(tmp_path, capsys, family):
    prompt, settings = "the red fox", {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    callbacks = {"generate_callback": {"prompts": [prompt], "interval": "20ba", **settings}}
    config = tiny_config(family, tmp_path, callbacks=callbacks, max_duration="20ba", optimizer__lr=1e-2)
    train(config).close()

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "hf")
    auto_class = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    inputs = torch.tensor([tokenizer(prompt)["input_ids"]])
    made = auto_class.from_pretrained(tmp_path / "run" / "hf").generate(inputs, **settings)[0]
    expected = tokenizer.decode(made[-6:], skip_special_tokens=True)
    assert expected
    assert f"prompt {prompt!r}  generation {expected!r}" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_in_context_tasks_see_what_the_model_has_learnt(tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("the red fox\n" * 400)
    tasks = saved_questions(tmp_path)
    for task in tasks:
        task["continuation_delimiter"] = " "
    tasks[-1] |= {"generation_kwargs": {"max_new_tokens": 4}, "early_stopping_criteria": ["\n"]}
    config = tiny_config(
        family,
        tmp_path,
        icl_tasks=tasks,
        eval_first=True,
        eval_interval="1dur",
        max_duration="40ba",
        optimizer__lr=3e-3,
        train_loader__dataset__path=str(tmp_path / "text.txt"),
    )
    train(config).close()

    scores = {
        (record["step"], record["label"].partition("/")[0]): list(record.values())[-1]
        for record in read_metrics(tmp_path / "run")
        if "label" in record
    }
    assert [scores[40, task["label"]] for task in tasks] == [1, 1, 1]
    assert scores[0, "language_modeling"] == scores[0, "generation_task_with_answers"] == 0
