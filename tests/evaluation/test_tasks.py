"""`foundry-ext eval --tasks`, with tasks in local files."""

import json
import math

import pytest
import torch
import yaml
from tokenizers import processors
from transformers import GenerationConfig

from foundry_ext.errors import ConfigError, DataError
from tests.support.processes import run_ranks
from tests.support.scoring import command, evaluated, plain_model
from tests.support.stand_ins import saved_model
from tests.support.tokenizers import tiny_tokenizer

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.slow

QUESTIONS = [f"{word} {n}:" for n, word in enumerate(["red", "a small", "the old river", "ship", "fox sees"])]
CHOICES = ["ab", "cd", "ef"]


def saved_task(folder, name, rows, **settings):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(folder / f"{name}.jsonl")}, "cache_dir": str(folder / "cache")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | {"doc_to_text": "question"} | settings))
    return str(folder / f"{name}.yaml")


def log_probability(model, question, answer):
    prompt, ending = (torch.tensor([tiny_tokenizer().encode(text)]) for text in (question, f" {answer}"))
    if model.config.is_encoder_decoder:
        return -model(prompt, labels=ending).loss.item() * ending.numel()
    labels = torch.cat([torch.full_like(prompt, -100), ending], 1)
    return -model(torch.cat([prompt, ending], 1), labels=labels).loss.item() * ending.numel()


def likelihood_task(folder):
    rows = [{"question": question, "answer": " " + CHOICES[n % 3]} for n, question in enumerate(QUESTIONS)]
    metrics = [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}]
    return saved_task(
        folder, "likely", rows, output_type="loglikelihood", doc_to_target="answer", metric_list=metrics
    )


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_tasks_score_what_plain_transformers_does(tmp_path, capsys, datasets_online, family):
    folder = saved_model(tmp_path, family)
    model, tokenizer = plain_model(folder), tiny_tokenizer()
    scores = torch.tensor([[log_probability(model, q, choice) for choice in CHOICES] for q in QUESTIONS])
    gold = [*scores[:3].argmax(1).tolist(), *scores[3:].argmin(1).tolist()]
    rows = [{"question": question, "gold": index} for question, index in zip(QUESTIONS, gold, strict=True)]
    choice = saved_task(
        tmp_path,
        "choice",
        rows,
        output_type="multiple_choice",
        doc_to_choice=CHOICES,
        doc_to_target="gold",
        metric_list=[{"metric": "acc"}],
    )

    def answer(question):
        prompt = torch.tensor([tokenizer.encode(question)])
        made = model.generate(prompt, max_new_tokens=3, pad_token_id=0)[0]
        start = 0 if model.config.is_encoder_decoder else prompt.numel()
        return tokenizer.decode(made[start:], skip_special_tokens=True)

    rows = [{"question": q, "answer": answer(q) + "x" * (n > 0)} for n, q in enumerate(QUESTIONS[:4])]
    settings = {
        "generation_kwargs": {"until": ["zzz"], "max_gen_toks": 3},
        "metric_list": [{"metric": "exact_match"}],
    }
    written = saved_task(
        tmp_path, "written", rows, output_type="generate_until", doc_to_target="answer", **settings
    )

    GenerationConfig(suppress_tokens=list(range(3, 350)), decoder_start_token_id=0).save_pretrained(folder)
    results = evaluated(tmp_path / "out.json", folder, "--tasks", f"{choice},{written}")["tasks"]
    assert (results["choice"]["acc"], results["written"]["exact_match"]) == (0.6, 0.25)
    assert "0.6000 ± 0.2449" in capsys.readouterr().out


@pytest.mark.parametrize("frame", ["<s> $A", "$A </s>", "<s> $A </s>", "$A"])
def test_a_decoder_gets_special_tokens_as_in_training(tmp_path, frame):
    """A BOS comes first if the tokenizer adds one, and no EOS follows a prompt."""
    folder, tokenizer = saved_model(tmp_path, "llama"), tiny_tokenizer(sentinels=False)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    specials = [("<s>", tokenizer.bos_token_id), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(frame, special_tokens=specials)
    tokenizer.save_pretrained(folder)
    model, plain = plain_model(folder), tiny_tokenizer().encode
    start = [tokenizer.bos_token_id] if "<s>" in frame else []

    def nats(prompt, text):
        labels = torch.tensor([[-100] * len(prompt) + plain(text)])
        return model(torch.tensor([prompt + plain(text)]), labels=labels).loss.item() * len(text)

    def answer(question):
        prompt = torch.tensor([start + plain(question)])
        made = model.generate(prompt, max_new_tokens=3, pad_token_id=0, suppress_tokens=range(259, 359))
        return tokenizer.decode(made[0, prompt.numel() :], skip_special_tokens=True)

    rows = [{"question": question, "answer": answer(question)} for question in QUESTIONS]
    rolling = {"doc_to_target": "question", "metric_list": [{"metric": "bits_per_byte"}]}
    written = {
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["zzz"], "max_gen_toks": 3, "suppress_tokens": list(range(259, 359))},
        "metric_list": [{"metric": "exact_match"}],
    }
    tasks = [
        likelihood_task(tmp_path),
        saved_task(tmp_path, "rolling", rows, output_type="loglikelihood_rolling", **rolling),
        saved_task(tmp_path, "written", rows, output_type="generate_until", **written),
    ]
    results = evaluated(tmp_path / "out.json", folder, "--tasks", ",".join(tasks))["tasks"]

    bits = sum(nats(start or [1], question) for question in QUESTIONS) / math.log(2)
    assert results["rolling"]["bits_per_byte"] == pytest.approx(bits / len("".join(QUESTIONS)), rel=1e-5)
    answers = [nats(start + plain(q), f" {CHOICES[n % 3]}") for n, q in enumerate(QUESTIONS)]
    assert math.log(results["likely"]["perplexity"]) == pytest.approx(sum(answers) / 5, rel=1e-5)
    assert results["written"]["exact_match"] == 1


def test_error_bars_need_no_pool_of_processes(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("DISABLE_MULTIPROC", raising=False)
    monkeypatch.setattr("multiprocessing.Pool", lambda *_: pytest.fail("a pool was started"))
    results = evaluated(
        tmp_path / "out.json", saved_model(tmp_path, "llama"), "--tasks", likelihood_task(tmp_path)
    )
    assert results["tasks"]["likely"]["perplexity_stderr"] > 0
    assert capsys.readouterr().out.startswith("model ")


def test_ranks_share_the_work_and_agree_with_one_process(tmp_path):
    folder = saved_model(tmp_path, "llama")
    words = [folder, "--tasks", likelihood_task(tmp_path)]

    def perplexity(name):
        return json.loads((tmp_path / name).read_text())["tasks"]["likely"]["perplexity"]

    evaluated(tmp_path / "plain.json", *words, "--limit", 4)
    model = plain_model(folder)
    mean = sum(log_probability(model, q, CHOICES[n % 3]) for n, q in enumerate(QUESTIONS[:4])) / 4
    assert perplexity("plain.json") == pytest.approx(math.exp(-mean), rel=1e-4)
    evaluated(tmp_path / "one.json", *words, "--num_fewshot", 2)
    run_ranks(evaluated, 2, tmp_path / "two.json", *words, "--num_fewshot", 2)
    assert perplexity("two.json") == pytest.approx(perplexity("one.json"), rel=1e-5)


def test_mistakes(tmp_path):
    folder, task = saved_model(tmp_path, "llama"), likelihood_task(tmp_path)
    with pytest.raises(ConfigError, match=r"there is no file missing.yaml"):
        command("eval", folder, "--tasks", "missing.yaml")
    with pytest.raises(ConfigError, match="no chat template"):
        command("eval", folder, "--tasks", task, "--chat")
    (tmp_path / "likely.jsonl").unlink()
    with pytest.raises(DataError, match="couldn't be loaded"):
        command("eval", folder, "--tasks", task)
