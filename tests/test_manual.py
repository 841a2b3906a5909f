"""The manual's examples run, its commands parse and its links lead somewhere.

Those of docs/models.md are in models/test_subclassing.py.
"""

import logging
import re
import shlex

import pytest
import yaml

from foundry_ext import cli, train
from foundry_ext.config import load_config
from foundry_ext.config.checks import parse_loader
from foundry_ext.errors import ConfigError
from tests.support.docs import ROOT, examples
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, saved_corpus, saved_tokenizer, step_metrics, tiny_config
from tests.support.stand_ins import saved_model, saved_pairs

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))]
(SMALLEST_RUN,) = examples("docs/configuration.md", "yaml")


def commands():
    """The arguments that each of the manual's shell lines gives to our command line."""
    for page in PAGES:
        for line in "".join(examples(page, "bash")).replace("\\\n", " ").splitlines():
            line = re.sub(
                r"^\S*composer .*(scripts/train.py|-m foundry_ext train)", "foundry-ext train", line
            )
            words = shlex.split(line.partition(" > ")[0], comments=True)
            if words and words[0].endswith("foundry-ext"):
                yield words[1:]


@pytest.mark.parametrize("words", commands(), ids=" ".join)
def test_a_command_parses_and_its_settings_are_valid(words, tmp_path):
    args = cli._parse(words)
    assert args.run.__name__ == "_" + words[0].replace("-", "_")
    if hasattr(args, "file") and hasattr(args, "overrides"):
        (tmp_path / "mine.yaml").write_text(SMALLEST_RUN)
        is_shipped = args.file.startswith("yamls/")
        assert load_config(ROOT / args.file if is_shipped else tmp_path / "mine.yaml", args.overrides).model


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text("utf-8")):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in (ROOT / "README.md").read_text("utf-8")] == []


def test_the_smallest_run_trains_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    offline = SMALLEST_RUN.replace("HuggingFaceTB/SmolLM2-135M", str(saved_tokenizer(tmp_path)))
    (tmp_path / "run.yaml").write_text(offline)
    exec(*examples("docs/configuration.md", "python"), {})
    (run,) = (tmp_path / "runs").iterdir()
    assert step_metrics(run, "step") == [1, 2]


def test_the_mistakes_are_reported_as_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrong = SMALLEST_RUN.replace("python-docs}", "python-docs, shufle: true}").replace("lr: 3e-4", "lr: -1")
    (tmp_path / "run.yaml").write_text(wrong)
    with pytest.raises(ConfigError) as caught:
        load_config("run.yaml")
    assert [f"error: {caught.value}\n"] == examples("docs/configuration.md", "text")


def test_the_attention_example(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("foundry_ext"), "propagate", True)
    with caplog.at_level(logging.INFO, "foundry_ext"):
        exec(*examples("docs/attention.md", "python"), {})
    assert "Attention backend: blockwise" in caplog.text


@pytest.mark.slow
def test_the_loaders_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_corpus(tmp_path / "my-corpus", documents=2000)
    saved_pairs(tmp_path).rename("my-pairs")
    denoising, mixture = map(yaml.safe_load, examples("docs/data.md", "yaml"))
    (pairs,) = map(yaml.safe_load, examples("docs/fine-tuning.md", "yaml"))
    train(tiny_config("t5", tmp_path / "a", max_seq_len=128, **denoising))
    assert "eval_cross_entropy" in read_metrics(tmp_path / "a/run")[-1]
    assert parse_loader(mixture["train_loader"]).options.dataset.phases
    train(tiny_config("t5", tmp_path / "b", **pairs))
    assert len(step_metrics(tmp_path / "b/run", "loss")) == 4


def wrapped_classes(folder):
    from transformers import AutoModelForCausalLM

    names = {"model": AutoModelForCausalLM.from_pretrained(saved_model(folder, "llama"))}
    exec(*examples("docs/parallelism.md", "python"), names)
    return [names[name].fsdp_config["transformer_layer_cls_to_wrap"] for name in ("args", "gpt2_args")]


@pytest.mark.slow
@pytest.mark.xla
def test_the_trainer_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_ranks(wrapped_classes, 1, tmp_path) == [[["LlamaDecoderLayer"], ["GPT2Block"]]]
