"""No key of Foundry's TrainConfig is silently ignored: each one is set, and seen to have its effect."""

import json
import logging
import os
from types import SimpleNamespace

import pytest
import torch
import yaml
from composer import Trainer
from llmfoundry.utils.config_utils import TRAIN_CONFIG_KEYS
from transformers import AutoModelForCausalLM

from foundry_ext import train
from foundry_ext.config import parse_config
from foundry_ext.errors import CheckpointError, ConfigError
from tests.support.checkpoints import opened
from tests.support.runs import read_metrics, saved_corpus, step_metrics, tiny_config
from tests.support.stand_ins import saved_pairs, saved_questions

pytestmark = pytest.mark.slow

SHOWN = set()
COMPUTED = ("n_gpus", "device_train_batch_size", "device_train_grad_accum")

PLUGIN = """
from composer import Callback
from llmfoundry import registry

@registry.callbacks.register_class("count_rows")
class CountRows(Callback):
    def __init__(self, key):
        self.key = key

    def after_forward(self, state, logger):
        logger.log_metrics({self.key: len(state.batch["input_ids"])})

    def after_train_batch(self, state, logger):
        logger.log_metrics({"clipped": sum(p.grad.square().sum() for p in state.model.parameters()).sqrt()})
"""


def shows(*keys):
    """Marks the test that shows the effect of these keys."""
    SHOWN.update(keys)
    return lambda test: test


def test_every_key_has_a_test_here():
    assert SHOWN == TRAIN_CONFIG_KEYS


def run(folder, **changes):
    trainer = train(tiny_config("llama", folder, **{"max_duration": "1ba", **changes}))
    trainer.close()
    return trainer


def text_loader(folder, **more):
    return {"name": "text", "dataset": {"path": str(saved_corpus(folder))}, **more}


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """One run with most keys away from their defaults."""
    folder = tmp_path_factory.mktemp("busy")
    (folder / "plugin.py").write_text(PLUGIN)
    trainer = run(
        folder,
        variables={"rate": 0.002},
        run_name="busy",
        seed=5,
        max_seq_len=24,
        train_loader=text_loader(folder),
        max_duration="2ep",
        train_subset_num_batches=2,
        global_train_batch_size=6,
        device_train_microbatch_size=3,
        optimizer={"name": "decoupled_lionw", "lr": "${variables.rate}"},
        scheduler={"name": "constant_with_warmup", "t_warmup": "2ba"},
        algorithms={"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.01}},
        code_paths=[str(folder / "plugin.py")],
        callbacks={"count_rows": {"key": "rows"}},
        loggers={"inmemory": {}},
        metadata={"owner": "me"},
        eval_loader=text_loader(folder),
        eval_interval="3ba",
        eval_first=True,
        eval_subset_num_batches=2,
        device_eval_batch_size=5,
        save_folder=str(folder / "saved"),
        save_filename="at-{batch}",
        save_latest_filename="newest",
        save_interval="1ba",
        save_num_checkpoints_to_keep=2,
        save_ignore_keys=["state/optimizers"],
    )
    (logger,) = (each for each in trainer.logger.destinations if hasattr(each, "hyperparameters"))
    return SimpleNamespace(folder=folder, run=folder / "run", state=trainer.state, logger=logger)


@shows("model", "tokenizer", "train_loader", "max_seq_len", "global_train_batch_size")
@shows("max_duration", "train_subset_num_batches", "run_name", "seed")
def test_what_is_trained_on_what(busy):
    assert busy.state.model.config.model_type == "llama"
    assert busy.state.model.tokenizer.name_or_path == str(busy.folder / "tokenizer")
    assert step_metrics(busy.run, "tokens") == [6 * 24] * 4
    assert (busy.state.run_name, busy.state.rank_zero_seed) == ("busy", 5)


@shows("variables", "optimizer", "scheduler", "algorithms")
def test_how_it_is_trained(busy):
    assert type(busy.state.optimizers[0]).__name__ == "DecoupledLionW"
    # Composer moves the schedule before its clock, so the first rate serves two steps.
    assert step_metrics(busy.run, "lr") == pytest.approx([0, 0, 0.001, 0.002])
    assert [float(norm) for _, norm in busy.logger.data["clipped"]] == pytest.approx([0.01] * 4, rel=1e-3)


@shows("code_paths", "callbacks", "loggers", "device_train_microbatch_size")
def test_a_plugin_sees_the_microbatches(busy):
    assert [float(value) for _, value in busy.logger.data["rows"]] == [3] * 8


@shows("eval_loader", "eval_interval", "eval_first", "eval_subset_num_batches", "device_eval_batch_size")
def test_evaluation(busy):
    assert [record["step"] for record in read_metrics(busy.run) if "eval_accuracy" in record] == [0, 3, 4]
    assert int(busy.state.eval_timestamp.sample) == 2 * 5


@shows("save_folder", "save_filename", "save_latest_filename", "save_interval")
@shows("save_num_checkpoints_to_keep", "save_ignore_keys")
def test_saving(busy):
    saved = busy.folder / "saved"
    assert {path.name for path in saved.glob("[!.]*")} == {"at-3", "at-4", "newest"}
    assert "optimizers" not in opened(saved / "at-4").state


@shows("metadata", "flatten_metadata", "log_config")
def test_what_loggers_are_told(busy, tmp_path):
    def told(folder, **changes):
        trainer = run(folder, loggers={"inmemory": {}}, metadata={"owner": "me"}, **changes)
        return trainer.logger.destinations[0].hyperparameters

    assert busy.logger.hyperparameters["owner"] == "me"
    assert told(tmp_path / "nested", flatten_metadata=False)["metadata"] == {"owner": "me"}
    assert "max_duration" not in told(tmp_path / "silent", log_config=False)


@shows("load_path", "load_weights_only", "load_ignore_keys", "load_strict_model_weights")
def test_loading(busy, tmp_path):
    load = {"load_path": str(busy.folder / "saved" / "at-4"), "load_weights_only": True}
    load["optimizer"] = {"name": "decoupled_adamw", "lr": 0.0, "weight_decay": 0.0}
    state = run(tmp_path / "ignoring", load_ignore_keys=["state/model/*model.norm*"], **load).state
    source, loaded = busy.state.model.model.model, state.model.model.model
    assert int(state.timestamp.batch) == 1
    assert torch.equal(loaded.embed_tokens.weight, source.embed_tokens.weight)
    assert (loaded.norm.weight == 1).all() and not (source.norm.weight == 1).all()

    deeper = {**load, "model__config_overrides": {"num_hidden_layers": 3}}
    with pytest.raises(CheckpointError, match="load_strict_model_weights"):
        run(tmp_path / "strict", **deeper)
    with pytest.warns(UserWarning, match="lacks"):
        run(tmp_path / "lenient", load_strict_model_weights=False, **deeper)


@shows("autoresume", "save_overwrite", "save_weights_only")
def test_running_again(tmp_path):
    run(tmp_path)
    with pytest.raises((CheckpointError, ConfigError), match="save_overwrite"):
        run(tmp_path, autoresume=False)
    assert "optimizers" in opened(tmp_path / "run" / "checkpoints" / "ep0-ba1").state
    run(tmp_path, save_overwrite=True, save_weights_only=True)
    assert "optimizers" not in opened(tmp_path / "run" / "checkpoints" / "ep0-ba1").state


@shows("only_composer_checkpoint", "only_hf_checkpoint")
def test_saving_without_training(tmp_path):
    assert int(run(tmp_path / "a", only_composer_checkpoint=True).state.timestamp.batch) == 0
    assert "model" in opened(tmp_path / "a" / "run" / "checkpoints" / "ep0-ba0").state

    exporter = {"save_folder": str(tmp_path / "export"), "save_interval": "1dur"}
    trainer = run(tmp_path / "b", only_hf_checkpoint=True, callbacks={"hf_checkpointer": exporter})
    assert int(trainer.state.timestamp.batch) == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "export" / "huggingface" / "ba0").num_parameters()


@shows("precision", "accumulate_train_batch_on_tokens")
def test_keys_that_change_the_arithmetic(tmp_path):
    pairs = {"name": "finetuning", "dataset": {"hf_name": str(saved_pairs(tmp_path)), "split": "train"}}

    def loss(name, **changes):
        run(tmp_path / name, train_loader=pairs, global_train_batch_size=16, **changes)
        return step_metrics(tmp_path / name / "run", "loss")[0]

    plain = loss("plain")
    assert 1e-6 < abs(loss("bf16", precision="amp_bf16") - plain) < 0.05
    # The responses have one or two digits, so a mean over rows isn't the mean over tokens.
    by_rows = loss("rows", accumulate_train_batch_on_tokens=False, device_train_microbatch_size=1)
    assert 1e-4 < abs(by_rows - plain) < 0.05


@shows("icl_tasks", "icl_tasks_str", "icl_seq_len", "icl_subset_num_batches")
@shows("eval_gauntlet", "eval_gauntlet_str", "eval_loaders")
@pytest.mark.parametrize("suffix", ["", "_str"])
def test_in_context_tasks_and_several_loaders(tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    benchmark = {"name": "language_modeling", "num_fewshot": 0, "random_baseline": 0.0}
    gauntlet = {"weighting": "EQUAL", "categories": [{"name": "words", "benchmarks": [benchmark]}]}
    sections = {"icl_tasks": saved_questions(tmp_path)[:1], "eval_gauntlet": gauntlet}
    (tmp_path / "tasks.yaml").write_text(yaml.safe_dump(sections))
    trainer = run(
        tmp_path,
        **{key + suffix: str(tmp_path / "tasks.yaml") if suffix else sections[key] for key in sections},
        icl_seq_len=20,
        icl_subset_num_batches=1,
        device_eval_batch_size=2,
        eval_subset_num_batches=1,
        eval_loaders=[text_loader(tmp_path, label=label) for label in "ab"],
        loggers={"inmemory": {}},
    )
    labels = [record["label"] for record in read_metrics(tmp_path / "run") if "label" in record]
    assert labels == ["eval/a", "eval/b", "language_modeling/0-shot"]
    task = trainer.state.evaluators[-1]
    assert (task.subset_num_batches, task.dataloader.dataloader.dataset.max_seq_len) == (1, 20)
    assert "icl/metrics/eval_gauntlet/words" in trainer.logger.destinations[0].data


@shows("progress_bar", "log_to_console", "console_log_interval")
def test_the_console(tmp_path, capsys, monkeypatch):
    def printed(name, **changes):
        run(tmp_path / name, max_duration="4ba", **changes)
        return capsys.readouterr().out

    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert "100%|" in printed("bar", progress_bar=True)
    lines = printed("lines", progress_bar=False, console_log_interval="2ba")
    assert [f"step {step}/4" in lines for step in (2, 3, 4)] == [True, False, True] and "%|" not in lines
    assert printed("nothing", progress_bar=False, log_to_console=False) == ""


@shows("max_split_size_mb", "expandable_segments", "cuda_load_lazy", "python_log_level")
@shows("dist_timeout", "spin_dataloaders")
def test_keys_that_are_handed_to_the_libraries(tmp_path, monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_MODULE_LOADING"):
        monkeypatch.setenv(name, "restored afterwards")
    for library in ("foundry_ext", "llmfoundry", "streaming", "composer"):
        logger = logging.getLogger(library)
        monkeypatch.setattr(logger, "level", logger.level)
    handed, initialise = {}, Trainer.__init__
    monkeypatch.setattr(
        Trainer, "__init__", lambda self, **given: handed.update(given) or initialise(self, **given)
    )

    cuda = {"max_split_size_mb": 64, "expandable_segments": False, "cuda_load_lazy": True}
    run(tmp_path, python_log_level="error", dist_timeout=77, spin_dataloaders=False, **cuda)
    assert os.environ["PYTORCH_ALLOC_CONF"] == os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"
    assert os.environ["CUDA_MODULE_LOADING"] == "LAZY"
    assert logging.getLogger("llmfoundry").level == logging.ERROR
    assert (handed["dist_timeout"], handed["spin_dataloaders"]) == (77, False)


@shows("profiler")
def test_the_profiler(tmp_path):
    profiler = {
        "schedule": {"skip_first": 0, "wait": 0, "warmup": 0, "active": 1, "repeat": 1},
        "json_trace_handler": {"folder": str(tmp_path / "traces")},
        "torch_prof_folder": str(tmp_path / "torch"),
        "sys_prof_cpu": False,
    }
    run(tmp_path, max_duration="2ba", profiler=profiler)
    assert any(json.loads(file.read_text()) for file in (tmp_path / "traces").glob("ep*.json"))


@shows("compile_config")
def test_compiling(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.register_backend(backend, "counting")
    run(tmp_path, compile_config={"backend": "counting"})
    assert graphs


@shows("fsdp_config", "tp_config")
@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"fsdp_config": {"data_parallel_shard_degree": 2}}, r"shard 2\) needs 2 devices"),
        ({"tp_config": {"tensor_parallel_degree": 2}}, r"tensor 2\) needs 2 devices"),
    ],
)
def test_the_old_blocks_decide_the_layout(tmp_path, block, message):
    with pytest.raises(ConfigError, match=message):
        run(tmp_path, **block)


@shows(*COMPUTED)
@pytest.mark.parametrize("key", COMPUTED)
def test_keys_that_foundry_overwrites_are_reported(tmp_path, key):
    with pytest.warns(UserWarning, match=f"{key}: not used"):
        parse_config(tiny_config("llama", tmp_path, **{key: 4}))
