"""Generated answers and their scores, from `foundry-ext eval` and during training."""

import json
import random

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from foundry_ext import train
from foundry_ext.errors import ConfigError, DataError
from foundry_ext.evaluation.answers import score_answer
from tests.support.chats import TEMPLATES, chat_tokenizer, turns, write_records
from tests.support.docs import examples
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, saved_corpus, tiny_config
from tests.support.scoring import command, evaluated, plain_model

LEARNT = {"a": "red fox", "bb b": "ship", "c c c c": "old river", "dd": "it", "e e e": "sees", "f": "no way"}
# The references of the last three are not what was learnt: ROUGE-L is 4/5, 0 and 1 for them.
HELD_OUT = [*LEARNT.items(), ("a", "a red fox"), ("dd", "that"), ("bb b", "Ship!")]
EXPECTED = {"exact_match": 6 / 9, "rougeL": 7.8 / 9, "rouge2": (3 + 2 / 3) / 9}
FIELDS = {"prompt_field": "q", "response_field": "a"}


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def tuned_on(family, folder, records, fields, **changes):
    dataset = {"path": str(write_records(folder / "train.jsonl", records)), **fields}
    loader = {"name": "finetuning", "dataset": dataset}
    settings = {"max_duration": "60ba", "optimizer__lr": 3e-3, "global_train_batch_size": len(records)}
    train(tiny_config(family, folder, train_loader=loader, **settings | changes))
    return folder / "run"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """For each family, a folder with a run that knows LEARNT by heart."""
    folders = {}
    for family in ("t5", "llama"):
        folder = folders[family] = tmp_path_factory.mktemp(family)
        write_records(folder / "held-out.jsonl", [{"q": q, "a": a} for q, a in HELD_OUT])
        dropout = {"model__config_overrides": {"dropout_rate": 0.0}} if family == "t5" else {}
        tuned_on(family, folder, [{"q": q, "a": a} for q, a in LEARNT.items()], FIELDS, **dropout)
    return folders


def test_rouge_is_that_of_googles_scorer_on_ascii():
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rouge1", "rouge2", "rougeL"])
    rng, words = random.Random(0), ["The", "the", "fox,", "fox's", "a_b", "3.5", "x-ray", "\n", "?"]
    for _ in range(100):
        prediction, reference = (" ".join(rng.choices(words, k=rng.randint(0, 9))) for _ in range(2))
        scores = score_answer(prediction, reference)
        for name, expected in scorer.score(reference, prediction).items():
            assert scores[name] == pytest.approx(expected.fmeasure, abs=1e-6)


@pytest.mark.parametrize(
    ("prediction", "reference", "rouge"),
    [("Рыжая лиса", "рыжая кошка", 1 / 2), ("我爱猫", "我爱狗", 2 / 3), ("किताब है", "कातिब है", 1 / 2)],
)
def test_rouge_counts_the_words_of_any_script(prediction, reference, rouge):
    assert score_answer(prediction, reference)["rougeL"] == pytest.approx(rouge)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_pairs_are_scored_and_answered(tuned, tmp_path, capsys, family):
    folder = tuned[family]
    results = evaluated(tmp_path / "out.json", folder / "run", "--data", folder / "held-out.jsonl")
    assert {name: results[name] for name in EXPECTED} == pytest.approx(EXPECTED)
    assert (results["examples"], results["cut_short"]) == (9, 0)
    predictions = lines(tmp_path / "out.predictions.jsonl")
    assert [(each["prompt"], each["reference"], each["prediction"]) for each in predictions] == [
        (prompt, reference, LEARNT[prompt]) for prompt, reference in HELD_OUT
    ]

    model, tokenizer = plain_model(folder / "run/hf"), AutoTokenizer.from_pretrained(folder / "run/hf")
    nats = tokens = 0
    for prompt, response in HELD_OUT:
        inputs, labels = tokenizer.encode(prompt), tokenizer.encode(f"{response}</s>")
        count = len(labels)
        if family == "llama":
            inputs, labels = inputs + labels, [-100] * len(inputs) + labels
        nats += model(torch.tensor([inputs]), labels=torch.tensor([labels])).loss.item() * count
        tokens += count
    assert (results["cross_entropy"], results["tokens"]) == (pytest.approx(nats / tokens, rel=1e-5), tokens)

    capsys.readouterr()
    command("generate", folder / "run", "a", "bb b")
    assert capsys.readouterr().out == "red fox\n\nship\n"


@pytest.mark.slow
def test_the_data_says_whether_it_is_pairs_or_text(tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = tuned["llama"] / "run"

    def results(*words):
        return evaluated(tmp_path / "out.json", run, "--limit", 2, "--data", *words)

    (tmp_path / "a.csv").write_text("Prompt;Completion;note\na;red fox;\ndd;that;\nf;no way;\n")
    (tmp_path / "b.csv").write_text("x,y\na,red fox\n")
    assert (results("a.csv")["exact_match"], results("a.csv", "--max_new_tokens", 3)["cut_short"]) == (0.5, 1)
    assert results("b.csv", "dataset.prompt_field=x", "dataset.response_field=y")["exact_match"] == 1
    assert results(saved_corpus(tmp_path))["objective"] == "text"
    with pytest.raises(DataError, match=r"fields are 'x', 'y'.*dataset.prompt_field=NAME"):
        results("b.csv")

    (tmp_path / "predictions.jsonl").write_text("mine")
    command("eval", run, "--data", "a.csv")
    assert ((tmp_path / "predictions.jsonl").read_text(), len(lines(tmp_path / "predictions-2.jsonl"))) == (
        "mine",
        3,
    )


@pytest.mark.slow
def test_a_conversations_last_turn_is_answered_up_to_the_templates_end_token(tmp_path, capsys):
    why = "{{ '<why></why>' if m.role == 'assistant' }}{{ m.content }}"
    chat_tokenizer("{{ day }}" + TEMPLATES["chatml"].replace("{{ m.content }}", why)).save_pretrained(
        tmp_path / "chat"
    )
    records = [{"messages": turns("a", "yes")}, {"messages": turns("b", "no", "c", "maybe")}]
    variables, tokenizer = {"chat_template_kwargs": {"day": "7"}}, {"name": str(tmp_path / "chat")}
    run = tuned_on("llama", tmp_path, records, variables, tokenizer=tokenizer, max_seq_len=96)
    results = evaluated(tmp_path / "out.json", run, "--data", tmp_path / "train.jsonl")
    assert (results["exact_match"], results["cut_short"], results["bytes"]) == (
        1,
        0,
        len("yesnomaybe" + 3 * "<why></why>"),
    )
    last = lines(tmp_path / "out.predictions.jsonl")[1]
    assert last["prompt"].endswith("no<|end|>\n<|start|>user\nc<|end|>\n<|start|>assistant\n")
    assert last["prompt"].startswith("7") and (last["reference"], last["prediction"]) == ("maybe", "maybe")
    capsys.readouterr()
    command("generate", run, "a")
    assert capsys.readouterr().out == "<why></why>yes\n"

    exported = AutoTokenizer.from_pretrained(run / "hf")
    prompt = exported.apply_chat_template(turns("a"), add_generation_prompt=True, return_tensors="pt")
    made = plain_model(run / "hf").generate(**prompt, max_new_tokens=40)
    assert exported.decode(made[0]) == "7<|start|>user\na<|end|>\n<|start|>assistant\n<why></why>yes<|end|>"

    data = write_records(tmp_path / "asked.jsonl", [{"q": "a", "a": "<why></why>yes"}])
    task = {"task": "asked", "dataset_path": "json", "test_split": "test", "output_type": "generate_until"}
    task["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "hf")}
    task["generation_kwargs"] = {"until": [], "max_gen_toks": 40}
    task |= {"doc_to_text": "q", "doc_to_target": "a", "metric_list": [{"metric": "exact_match"}]}
    (tmp_path / "asked.yaml").write_text(json.dumps(task))
    scores = evaluated(tmp_path / "task.json", run, "--tasks", tmp_path / "asked.yaml", "--chat")
    assert scores["tasks"]["asked"]["exact_match"] == 1


def test_answers_are_compared_in_one_unicode_form():
    assert set(score_answer("un caf\u00e9 noir", "un cafe\u0301 noir").values()) == {1}


def evaluate_while_training(family, source, folder, **changes):
    held_out = {"name": "finetuning", "dataset": {"path": str(source / "held-out.jsonl"), **FIELDS}}
    config = tiny_config(
        family,
        folder,
        model={"name": f"hf_{family}", "pretrained_model_name_or_path": str(source / "run/hf")},
        train_loader=held_out,
        eval_loader=held_out,
        max_duration="1ba",
        optimizer__lr=1e-9,
        device_eval_batch_size=2,
        eval_generate=True,
    )
    train(config | changes)


def check_evaluation(run, label="eval"):
    record = [each for each in read_metrics(run) if each.get("label", "eval") == label][-1]
    assert {name: record[f"eval_{name}"] for name in EXPECTED} == pytest.approx(EXPECTED)
    answers = lines(run / "predictions" / f"{label.replace('/', '-')}.jsonl")
    assert sorted(each["prediction"] for each in answers) == sorted(LEARNT[prompt] for prompt, _ in HELD_OUT)


@pytest.mark.slow
def test_evaluators_of_pairs_report_generation_metrics_during_training(tuned, tmp_path, capsys):
    (manual,) = map(yaml.safe_load, examples("docs/evaluation.md", "yaml"))
    pairs = manual.pop("eval_loader") | {"label": "pairs"}
    pairs["dataset"] = {"path": str(tuned["llama"] / "held-out.jsonl"), "packing": True, **FIELDS}
    text = {"name": "text", "label": "text", "dataset": {"path": str(saved_corpus(tmp_path, 8))}}
    evaluate_while_training(
        "llama", tuned["llama"], tmp_path, eval_loader=[pairs, text], eval_first=True, **manual
    )
    check_evaluation(tmp_path / "run", "eval/pairs")
    assert "eval_exact_match" not in read_metrics(tmp_path / "run")[-1]
    assert capsys.readouterr().out.count("exact_match 0.66667") == 2

    with pytest.raises(ConfigError, match="eval_generate has no pairs"):
        train(tiny_config("llama", tmp_path / "b", eval_generate=True))
    with pytest.raises(ConfigError, match="needs eval_generate"):
        train(tiny_config("llama", tmp_path / "b", eval_max_new_tokens=3))


LAYOUTS = [
    ("t5", "shard"),
    ("llama", "shard"),
    ("llama", "replicate"),
    ("t5", "tensor"),
    ("llama", "pipeline"),
    ("llama", "context"),
]


# For prompts that were never learnt, a beam search's answers are not all the greedy ones.
SEARCHED = [("t5", "shard"), ("llama", "tensor")]
UNSEEN = ["g", "ab", "c d", "e f", "dd a", "bb", "f c c"]


def on_two_ranks(tuned, folder):
    for family, axis in LAYOUTS:
        evaluate_while_training(family, tuned[family], folder / f"{family}-{axis}", parallelism={axis: 2})
    unseen = {"name": "finetuning", "dataset": {"path": str(folder / "unseen.jsonl"), **FIELDS}}
    settings = {"eval_loader": unseen, "eval_num_beams": 4, "eval_max_new_tokens": 9}
    for family, axis in SEARCHED:
        evaluate_while_training(family, tuned[family], folder / family, parallelism={axis: 2}, **settings)


@pytest.mark.slow
def test_every_layout_gives_the_same_answers(tuned, tmp_path):
    data = write_records(tmp_path / "unseen.jsonl", [{"q": prompt, "a": "it"} for prompt in UNSEEN])
    run_ranks(on_two_ranks, 2, tuned, tmp_path)
    for family, axis in LAYOUTS:
        check_evaluation(tmp_path / f"{family}-{axis}" / "run")

    def answers(file):
        return {each["prompt"]: each["prediction"] for each in lines(file)}

    greedy_differs = False
    for family, _ in SEARCHED:
        folder = tuned[family] / "run/hf"
        model, tokenizer, expected = plain_model(folder), AutoTokenizer.from_pretrained(folder), {}
        for prompt in UNSEEN:
            tokens, settings = (
                torch.tensor([tokenizer.encode(prompt)]),
                {"max_new_tokens": 9, "eos_token_id": 1},
            )
            made = model.generate(tokens, num_beams=4, **settings)[0]
            greedy_differs |= made.tolist() != model.generate(tokens, **settings)[0].tolist()
            expected[prompt] = tokenizer.decode(made, skip_special_tokens=True)
            expected[prompt] = expected[prompt].removeprefix(prompt * (family == "llama")).strip()
        assert answers(tmp_path / family / "run/predictions/eval.jsonl") == expected
        evaluated(tmp_path / "out.json", folder, "--data", data, "--num_beams", 4, "--max_new_tokens", 9)
        assert answers(tmp_path / "out.predictions.jsonl") == expected
    assert greedy_differs


def evaluate_each_source(tuned, folder):
    for name, data in sources_of_pairs(tuned, folder).items():
        evaluated(folder / f"{name}-2.json", tuned["t5"] / "run", *data, "--batch_size", 2)


def sources_of_pairs(tuned, folder):
    return {
        "ours": ["--data", tuned["t5"] / "held-out.jsonl"],
        "foundrys": [f"dataset.hf_name={folder / 'pairs'}", "dataset.split=train", "dataset.safe_load=false"],
    }


@pytest.mark.slow
def test_two_ranks_answer_each_pair_once_from_either_loader(tuned, tmp_path):
    (tmp_path / "pairs").mkdir()
    write_records(tmp_path / "pairs/train.jsonl", [{"prompt": q, "response": a} for q, a in HELD_OUT])
    run_ranks(evaluate_each_source, 2, tuned, tmp_path)
    alone = evaluated(
        tmp_path / "1.json",
        tuned["t5"] / "run",
        "--batch_size",
        2,
        *sources_of_pairs(tuned, tmp_path)["ours"],
    )
    ours, foundrys = (json.loads((tmp_path / f"{name}-2.json").read_text()) for name in ("ours", "foundrys"))
    assert ours | {"predictions": ""} == alone | {"predictions": ""}
    assert lines(tmp_path / "ours-2.predictions.jsonl") == lines(tmp_path / "1.predictions.jsonl")
    for key in ("examples", "tokens", "cross_entropy", "exact_match"):
        assert foundrys[key] == pytest.approx(alone[key], rel=1e-5)


def compilations_on_xla(source, folder):
    from torch_xla.debug import metrics

    counts = []
    for _ in range(2):
        words = ["--data", source / "held-out.jsonl", "--device", "xla", "--batch_size", 3]
        evaluated(folder / "out.json", source / "run", *words)
        counts.append(metrics.metric_data("CompileTime")[0])
    return counts


@pytest.mark.slow
@pytest.mark.xla
def test_xla_answers_without_compiling_for_each_token(tuned, tmp_path):
    ((first, second),) = run_ranks(compilations_on_xla, 1, tuned["t5"], tmp_path)
    results = json.loads((tmp_path / "out.json").read_text())
    assert {name: results[name] for name in EXPECTED} == pytest.approx(EXPECTED)
    assert first == second < 10
