"""`foundry-ext eval` on text, for each kind of model that it opens."""

import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from streaming import MDSWriter
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from foundry_ext import train
from foundry_ext.commands import eval as eval_command
from foundry_ext.config.layout import Layout
from foundry_ext.errors import CheckpointError, ConfigError, DataError
from foundry_ext.evaluation.likelihood import byte_lengths
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.training.specs import train_specs
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, saved_corpus, tiny_config
from tests.support.scoring import command, evaluated, plain_model
from tests.support.stand_ins import saved_model
from tests.support.tokenizers import tiny_tokenizer

TEXT = "The naïve fox said “漢字” and left. " * 12 + "End."


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("published"), "llama")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def trained(family, folder, **changes):
    """A run that has scored the first rows of its corpus, and that score."""
    config = tiny_config(family, folder, max_duration="2ba", optimizer__lr=1e-2, **changes)
    config["eval_loader"] = config["train_loader"] | {
        "dataset": config["train_loader"]["dataset"] | {"epoch_size": 16}
    }
    train(config | {"eval_interval": "2ba"})
    return folder / "run", pytest.approx(read_metrics(folder / "run")[-1]["eval_cross_entropy"], rel=1e-6)


def score(folder, model, *words):
    results = evaluated(folder / "out.json", model, "--limit", 16, "--data", saved_corpus(folder), *words)
    return results["cross_entropy"]


def test_the_figures_are_those_of_plain_transformers(llama, text, tmp_path, capsys):
    results = evaluated(
        tmp_path / "a" / "out.json",
        llama,
        "--data",
        text,
        "--max_seq_len",
        40,
        "--limit",
        7,
        "--batch_size",
        3,
    )
    rows = torch.tensor(tiny_tokenizer().encode(TEXT)[: 7 * 40]).view(7, 40)
    outputs = plain_model(llama)(rows, labels=rows)
    loss = outputs.loss.item()
    assert results["cross_entropy"] == pytest.approx(loss, rel=1e-6)
    assert results["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert results["tokens"] == results["bytes"] == 7 * 39  # this tokenizer's tokens are bytes
    assert results["bits_per_byte"] == pytest.approx(loss / math.log(2), rel=1e-6)
    assert results["accuracy"] == results["token_accuracy"]
    assert results["accuracy"] == (outputs.logits.argmax(-1)[:, :-1] == rows[:, 1:]).sum().item() / 273
    assert ["cross_entropy", f"{loss:.4f}"] in map(str.split, capsys.readouterr().out.splitlines())


def word_pieces():
    pieces = ["<unk>", "</s>", "▁", "▁The", "▁na", "ïve", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")


def merged_bytes():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = core.model.get_trainer()
    trainer.vocab_size, trainer.show_progress = 36, False  # stops with characters half merged
    core.train_from_iterator([TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize(("make", "added_space"), [(word_pieces, 1), (merged_bytes, 0), (ByT5Tokenizer, 0)])
def test_the_tokens_bytes_add_up_to_the_texts(make, added_space):
    tokenizer = make()
    tokens = [*tokenizer.encode(TEXT, add_special_tokens=False), tokenizer.eos_token_id]
    lengths = byte_lengths(tokenizer, set(tokens))
    assert sum(lengths[token] for token in tokens) == len(TEXT.encode()) + added_space


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "objective"),
    [
        ("t5", {"train_loader__mixture_of_denoisers": {"span_mean_lengths_and_ratios": [[2, 0.4]]}}),
        ("gemma", {"train_loader__dataset__mask_documents": True}),
    ],
)
def test_a_run_is_scored_on_its_own_objective_wherever_it_is_moved(tmp_path, family, objective):
    run, expected = trained(family, tmp_path / "old", **objective)
    run = run.rename(tmp_path / "run")
    shutil.rmtree(tmp_path / "old")  # with its tokenizer
    for model in (run, run / "checkpoints", run / "checkpoints" / "ep0-ba2", run / "hf"):
        assert score(tmp_path, model) == expected
    shutil.rmtree(run / "checkpoints")
    assert score(tmp_path, run) == expected
    assert score(tmp_path, (run / "hf").rename(tmp_path / "alone"), "--max_seq_len", 32) != expected


@pytest.mark.slow
@pytest.mark.parametrize("adapter_only", [False, True])
def test_lora(tmp_path, adapter_only):
    base = saved_model(tmp_path, "llama")
    model = {
        "name": "hf_llama",
        "pretrained_model_name_or_path": str(base),
        "peft_config": {
            "r": 2,
            "lora_alpha": 64,
            "target_modules": ["q_proj", "v_proj"],
            "modules_to_save": ["lm_head"],
        },
        "should_save_peft_only": adapter_only,
    }
    run, expected = trained("llama", tmp_path, model=model)
    assert score(tmp_path, base, "--max_seq_len", 32) != expected
    assert score(tmp_path, run / "hf") == expected
    if not adapter_only:
        shutil.rmtree(base)
    assert score(tmp_path, run) == expected


@pytest.mark.slow
def test_one_of_foundrys_models(tmp_path):
    sizes = {"d_model": 16, "n_heads": 2, "n_layers": 1, "expansion_ratio": 2, "vocab_size": 384}
    run, expected = trained("llama", tmp_path, model={"name": "mpt_causal_lm", "max_seq_len": 32, **sizes})
    assert score(tmp_path, run) == expected
    with pytest.raises(ConfigError, match="longer than the model's 32 positions"):
        score(tmp_path, run, "--max_seq_len", 64)


PLUGIN = """
import pathlib, torch
from foundry_ext import ComposerHFLlama, TrainSpec, register_train_spec

pathlib.Path(__file__).with_suffix(".ran").touch()

class Gained(ComposerHFLlama):
    def transform_model(self, model):
        model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.PReLU())
        return model

register_train_spec(TrainSpec("gained", Gained, ComposerHFLlama.flavors))
"""


@pytest.mark.slow
def test_a_runs_code_is_run_only_when_trusted(tmp_path, restored_specs):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    _, expected = trained("llama", tmp_path, code_paths=[str(tmp_path / "plugin.py")], model__name="gained")
    (tmp_path / "plugin.ran").unlink()
    (tmp_path / "plugin.py").write_text(PLUGIN + "\n")  # a new version, which is imported anew
    del train_specs()["gained"]
    with pytest.raises(ConfigError, match="--trust_remote_code"):
        score(tmp_path, tmp_path / "run")
    assert not (tmp_path / "plugin.ran").exists()
    assert score(tmp_path, tmp_path / "run", "--trust_remote_code") == expected


@pytest.mark.slow
def test_weights_that_a_checkpoint_lacks_are_not_made_up(tmp_path):
    run, _ = trained("llama", tmp_path, save_ignore_keys=["state/model/*norm*"])
    with pytest.raises(CheckpointError, match=r"lacks model.layers.0.input_layernorm"):
        score(tmp_path, run)


@pytest.mark.slow
def test_every_source_gives_the_same_score(llama, tmp_path):
    import datasets

    texts = [json.loads(line)["text"] for line in saved_corpus(tmp_path).read_text().splitlines()][:20]
    for number, document in enumerate(texts):
        (tmp_path / f"{number:02}.txt").write_text(document)
    (tmp_path / "a.csv").write_text("\n".join(["body", *texts]))
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(str(tmp_path / "saved"))
    with MDSWriter(out=str(tmp_path / "mds"), columns={"text": "str"}) as writer:
        for document in texts:
            writer.write({"text": document})
    sources = [
        ["--data", *sorted(tmp_path.glob("*.txt"))],
        ["--data", tmp_path / "*.txt"],
        ["--data", tmp_path / "a.csv", "dataset.text_field=body"],
        ["--data", tmp_path / "saved"],
        ["--data", tmp_path / "mds"],
        [f"dataset.remote={tmp_path / 'mds'}"],
    ]
    scores = [evaluated(tmp_path / "out.json", llama, *words, "--max_seq_len", 32) for words in sources]
    assert len({(each["cross_entropy"], each["tokens"]) for each in scores}) == 1


@pytest.mark.slow
def test_several_ranks_give_the_same_values(tmp_path, text):
    words = [
        saved_model(tmp_path, "t5"),
        "--data",
        text,
        "--max_seq_len",
        32,
        "--batch_size",
        2,
        "--limit",
        9,
    ]
    run_ranks(evaluated, 3, tmp_path / "ranks.json", *words)
    assert json.loads((tmp_path / "ranks.json").read_text()) == evaluated(tmp_path / "one.json", *words)


@pytest.mark.slow
@pytest.mark.xla
def test_xla_gives_the_same_values(llama, tmp_path, text):
    words = [llama, "--data", text, "--max_seq_len", 32, "--batch_size", 2, "--limit", 11]
    (on_xla,) = run_ranks(evaluated, 1, tmp_path / "xla.json", *words, "--device", "xla")
    on_cpu = evaluated(tmp_path / "cpu.json", *words)
    for key in ("cross_entropy", "tokens", "token_accuracy"):
        assert on_xla[key] == pytest.approx(on_cpu[key], rel=1e-5)


class PodHost(Runtime):
    """As on a TPU pod, whose one program takes the rows of all hosts and gives each the same sums."""

    def evaluate(self, model, batch):
        outputs = super().evaluate(model, batch)
        sums = torch.tensor(
            [outputs["cross_entropy"] * outputs["count"], outputs["correct"], outputs["count"]]
        )
        if self.data_size > 1:
            torch.distributed.all_reduce(sums)
        outputs.update(cross_entropy=sums[0] / sums[2], correct=sums[1], count=sums[2])
        return outputs


def evaluate_on_a_pod(folder, words):
    start_runtime = eval_command.start_runtime
    for slices in (1, 2):  # under tensor parallelism, the hosts load the same rows

        def start(config, placement, slices=slices):
            rank = start_runtime(config, placement).data_rank
            host = PodHost(config, replace(placement, layout=Layout(replicate=slices)))
            host.data_rank, host.data_size = rank % slices, slices
            return host

        eval_command.start_runtime = start
        evaluated(folder / f"{slices}.json", *words)


@pytest.mark.slow
def test_a_pods_hosts_give_one_hosts_values(llama, tmp_path, text):
    words = [llama, "--data", text, "--max_seq_len", 32, "--batch_size", 2, "--limit", 11]
    run_ranks(evaluate_on_a_pod, 2, tmp_path, words)
    alone = evaluated(tmp_path / "alone.json", *words)
    for slices in (1, 2):
        on_the_pod = json.loads((tmp_path / f"{slices}.json").read_text())
        for key in ("cross_entropy", "bits_per_byte", "token_accuracy", "tokens"):
            assert on_the_pod[key] == pytest.approx(alone[key], rel=1e-6)


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    """In the folder `d`, below the current one."""
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()
    Path("d/t.jsonl").write_text('{"prompt": "a", "response": "b"}\n')
    return Path("d/t.jsonl")


@pytest.mark.parametrize(
    "words",
    [
        "--data d --output d/t.jsonl",
        "--data d --output d/new/results.json",
        "--data d/*.jsonl --output d/t.jsonl",
        "--data d/*.jsonl --output d/results.json",  # its predictions would match
        "--data **/*.jsonl --output a/b/results.json",
        "dataset.path=d --output d/t.jsonl",
        "--data d --output link",
        "--data d --output hard-link",
        "--data links --output d/t.jsonl",
    ],
)
def test_the_output_neither_replaces_the_data_nor_joins_it(llama, pairs, words):
    Path("links").mkdir()
    for link in ("link", "links/t.jsonl"):
        Path(link).symlink_to(pairs.absolute())
    os.link(pairs, "hard-link")
    with pytest.raises(ConfigError, match="would replace the data"):
        command("eval", llama, *words.split())
    assert list(Path("d").iterdir()) == [pairs] and "prompt" in pairs.read_text()


def test_a_folder_of_splits_is_not_scored_on_its_training_text(llama, pairs):
    shutil.copy(pairs, "d/test.jsonl")
    with pytest.raises(DataError, match=r"--data .*d/test.jsonl"):
        command("eval", llama, "--data", "d")
    assert evaluated("out.json", llama, "--data", "d/t.jsonl", "d/test.jsonl")["examples"] == 2


def test_a_link_and_a_pipe_are_written_to(llama, pairs):
    Path("link.json").symlink_to("target.json")
    results = evaluated("link.json", llama, "--data", pairs)
    assert Path("link.json").is_symlink() and json.loads(Path("target.json").read_text()) == results

    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        command("eval", llama, "--data", pairs, "--output", "pipe")
        assert json.load(pipe) == results | {"predictions": "predictions.jsonl"}
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("place", ["the data", "read-only"])
def test_predictions_go_to_the_cache_where_the_current_folder_cannot_take_them(
    llama, pairs, monkeypatch, capsys, place
):
    here, data = pairs.parent.absolute(), "." if place == "the data" else "t.jsonl"
    monkeypatch.chdir(here)
    if place == "read-only":  # permissions don't stop root
        monkeypatch.setattr(os, "access", lambda path, *_, **__: Path(path) != here)
    command("eval", llama, "--data", data)
    assert os.listdir() == ["t.jsonl"]
    assert json.loads(Path(capsys.readouterr().out.split()[-1]).read_text())["reference"] == "b"


def test_the_results_hold_no_secret(llama, tmp_path, capsys):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/train.jsonl").write_text(json.dumps({"text": TEXT}))
    words = ["dataset.hf_kwargs.token=opensesame", f"dataset.hf_name={tmp_path / 'saved'}"]
    results = evaluated(tmp_path / "out.json", llama, *words, "--max_seq_len", 32)
    assert results["data"] == str(tmp_path / "saved")
    assert "opensesame" not in json.dumps(results) + capsys.readouterr().out


def test_rotary_positions_may_be_extrapolated(tmp_path, text):
    folder = saved_model(tmp_path, "llama")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16}))
    with pytest.warns(UserWarning, match="how it extrapolates"):
        results = evaluated(tmp_path / "out.json", folder, "--data", text, "--max_seq_len", 40, "--limit", 1)
    row = torch.tensor([tiny_tokenizer().encode(TEXT)[:40]])
    assert results["cross_entropy"] == pytest.approx(plain_model(folder)(row, labels=row).loss.item())


@pytest.mark.parametrize(
    ("words", "error", "message"),
    [
        ("MODEL", ConfigError, "nothing to score"),
        ("MODEL --data text.txt --chat", ConfigError, "are for --tasks"),
        ("MODEL --data text.txt --max_new_tokens 3", ConfigError, "are for pairs"),
        ("MODEL --data text.txt --num_beams 3", ConfigError, "are for pairs"),
        ("MODEL --data text.txt --output .", ConfigError, "can't be written"),
        ("MODEL --data text.txt --output text.txt/a.json", ConfigError, "can't be written"),
        ("MODEL --data text.txt --output text.txt", ConfigError, "would replace the data"),
        ("MODEL --data text.txt dataset.txt_field=a", ConfigError, "Did you mean 'text_field'"),
        ("MODEL --data text.txt name=txt", ConfigError, "Did you mean 'text'"),
        ("MODEL --data text.txt drop_last=true", ConfigError, "drop_last"),
        ("MODEL --data test.txt", DataError, "Did you mean 'text.txt'"),
        ("MODEL --data text.txt --max_seq_len 2000", DataError, "lower max_seq_len"),
        ("runs/mine --data text.txt", ConfigError, "is not a run, a checkpoint or a model's folder"),
        (". --data text.txt", CheckpointError, "There is no checkpoint"),
    ],
)
def test_mistakes(llama, text, monkeypatch, words, error, message):
    monkeypatch.chdir(text.parent)
    with pytest.raises(error, match=message):
        command("eval", *words.replace("MODEL", str(llama)).split())


@pytest.mark.slow
def test_a_decoders_accuracy_is_shown_once_and_kept_under_composers_names(tmp_path, capsys):
    config = tiny_config("llama", tmp_path, max_duration="1ba", train_loader__dataset__eval_fraction=0.1)
    trainer = train(config)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("eval at step")]
    assert line.split()[4::2] == ["eval_cross_entropy", "eval_accuracy"]
    assert {"MaskedAccuracy", "TokenAccuracy"} <= trainer.state.eval_metric_values.keys()
