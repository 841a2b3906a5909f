import json
import logging
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from llmfoundry.models.mpt import MPTForCausalLM
from streaming import MDSWriter

from foundry_ext import train
from foundry_ext.checkpoint.load.changes import breaking_changes
from foundry_ext.config import parse_config
from foundry_ext.errors import CheckpointError, ConfigError
from tests.support.checkpoints import contents, curve, exit_code, exit_codes, names_in, opened, saved_tensors
from tests.support.faults import CODE_PATHS
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config

DROPOUT = {"t5": {"dropout_rate": 0.1}, "llama": {"attention_dropout": 0.1}}
XLA = {"CPU_NUM_DEVICES": "4"}


def twelve_steps(family, tmp_path, stops, **changes):
    """The configs of an unbroken run, and of one that gets SIGTERM during each step in `stops`."""
    shared = {
        "max_duration": "12ba",
        "model__config_overrides": DROPOUT[family],
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": "3ba"},
        "code_paths": CODE_PATHS,
        **changes,
    }
    unbroken = tiny_config(family, tmp_path, run_dir=str(tmp_path / "unbroken"), **shared)
    return unbroken, tiny_config(family, tmp_path, callbacks={"send_signal": {"steps": stops}}, **shared)


def assert_same_run(tmp_path, steps=12):
    assert len(step_metrics(tmp_path / "run", "loss")) == steps
    assert curve(tmp_path / "run") == curve(tmp_path / "unbroken")
    torch.testing.assert_close(
        saved_tensors(tmp_path / "run"), saved_tensors(tmp_path / "unbroken"), rtol=0, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "workers", "epoch_steps", "optimizer"),
    [("t5", 0, 5, "adafactor"), ("t5", 2, 4, "decoupled_adamw"), ("llama", 2, 5, "adalr_lion")],
)
def test_three_times_four_steps_equal_twelve(tmp_path, family, workers, epoch_steps, optimizer):
    unbroken, broken = twelve_steps(
        family,
        tmp_path,
        [4, 8],
        optimizer__name=optimizer,
        train_loader__num_workers=workers,
        train_loader__dataset__epoch_size=8 * epoch_steps,
        train_loader__dataset__eval_fraction=0.1,
    )
    assert exit_codes([unbroken, broken, broken, broken]) == [0, 143, 143, 0]
    assert_same_run(tmp_path)
    assert names_in(tmp_path / "run/checkpoints")[-2:] == [f"ep{12 // epoch_steps}-ba12", "latest"]


@pytest.mark.slow
@pytest.mark.xla
def test_three_times_four_steps_equal_twelve_on_xla(tmp_path):
    unbroken, broken = twelve_steps(
        "t5", tmp_path, [4, 8], device="xla", train_loader__dataset__epoch_size=40
    )
    assert run_ranks(exit_codes, 1, [unbroken, broken], env=XLA) == [[0, 143]]
    assert run_ranks(exit_codes, 1, [broken, broken], env=XLA) == [[143, 0]]
    assert_same_run(tmp_path)


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_all_and_resumes_exactly(tmp_path):
    unbroken, broken = twelve_steps("t5", tmp_path, [4, 8], train_loader__dataset__epoch_size=40)
    broken["callbacks"]["send_signal"]["rank"] = 1
    assert run_ranks(exit_codes, 2, [unbroken, broken, broken, broken]) == [[0, 143, 143, 0]] * 2
    assert_same_run(tmp_path)
    sizes = [path.stat().st_size for path in (tmp_path / "run/checkpoints/latest").glob("*_0.distcp")]
    assert len(sizes) == 2 and min(sizes) > 0.8 * max(sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "signalled", "layout"),
    [
        (2, 1, {}),
        pytest.param(1, 0, {"device": "xla"}, marks=pytest.mark.xla),
        (2, 0, {"parallelism": {"pipeline": 2, "pipeline_schedule": "gpipe"}}),
        (4, 3, {"parallelism": {"pipeline": 2, "shard": 2}}),
    ],
)
def test_a_signal_between_microbatches_saves_the_step_before(tmp_path, ranks, signalled, layout):
    splitting = {"device_train_microbatch_size": 1, "max_duration": "4ba", **layout}
    unbroken, broken = twelve_steps("llama", tmp_path, [3], **splitting)
    broken["callbacks"]["send_signal"] |= {"rank": signalled, "after_forward": True}
    runs = [unbroken, broken, {**broken, "callbacks": None}]
    assert run_ranks(exit_codes, ranks, runs, env={"CPU_NUM_DEVICES": "2"}) == [[0, 143, 0]] * ranks
    assert names_in(tmp_path / "run/checkpoints") == ["ep0-ba2", "ep0-ba4", "latest"]
    assert_same_run(tmp_path, steps=4)


@pytest.mark.slow
def test_a_streaming_dataset_resumes_within_an_epoch_and_at_its_end(tmp_path):
    rows = np.random.default_rng(0).integers(3, 200, size=(32, 32), dtype=np.int32)
    with MDSWriter(out=str(tmp_path / "mds"), columns={"tokens": "ndarray:int32"}) as writer:
        for row in rows:
            writer.write({"tokens": row})
    dataset = {"local": str(tmp_path / "mds"), "max_seq_len": 32, "shuffle": True}
    loader = {"name": "text", "dataset": dataset, "drop_last": True, "num_workers": 0}
    unbroken, broken = twelve_steps("llama", tmp_path, [4, 6], train_loader=loader)
    # One process each: streaming keeps its position in shared memory until its process ends.
    codes = [run_ranks(exit_code, 1, config) for config in (unbroken, broken, broken, broken)]
    assert codes == [[0], [143], [143], [0]]
    assert_same_run(tmp_path)

    # A stop between the microbatches of an epoch's first step, when the dataset has begun that epoch.
    shutil.rmtree(tmp_path / "run")
    broken |= {"device_train_microbatch_size": 4, "callbacks": {"send_signal": {"steps": [5]}}}
    assert run_ranks(exit_code, 1, broken) == [143]
    assert opened(tmp_path / "run/checkpoints/ep1-ba4").state["dataset_state"]["train"]["epoch"] == 1


@pytest.mark.slow
def test_a_foundry_model_resumes_exactly(tmp_path):
    unbroken, broken = twelve_steps("llama", tmp_path, [5])
    for config in (unbroken, broken):
        config["model"] = {
            "name": "mpt_causal_lm",
            "d_model": 32,
            "n_heads": 2,
            "n_layers": 1,
            "max_seq_len": 32,
        }
        config["model"] |= {"vocab_size": 400, "resid_pdrop": 0.1, "loss_fn": "torch_crossentropy"}
        config["model"]["attn_config"] = {"attn_impl": "torch"}
    broken["callbacks"]["hf_checkpointer"] = {"save_folder": str(tmp_path), "save_interval": "5ba"}
    assert exit_codes([unbroken, broken, broken]) == [0, 143, 0]
    assert_same_run(tmp_path)
    assert names_in(tmp_path / "huggingface") == ["ba10", "ba12", "ba5"]  # the signal's step included
    exports = [MPTForCausalLM.from_pretrained(tmp_path / name) for name in ("run/hf", "huggingface/ba12")]
    torch.testing.assert_close(*(model.state_dict() for model in exports), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("t5", {"allow_pad_trimming": True}),
        ("llama", {"packing_ratio": 3.0, "max_seq_len": 32}),
    ],
    ids=["padded", "trimmed", "packed"],
)
def test_foundrys_finetuning_loader_resumes_and_a_run_of_epochs_finishes(tmp_path, family, settings):
    rows = round(48 * settings.get("packing_ratio", 1))
    (tmp_path / "pairs").mkdir()
    pairs = [{"prompt": f"{number} twice is ", "response": str(2 * number)} for number in range(rows)]
    (tmp_path / "pairs/train.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    dataset = {"hf_name": str(tmp_path / "pairs"), "split": "train", "shuffle": True, **settings}
    dataset["safe_load"] = False  # which only Foundry's loader has
    unbroken, broken = twelve_steps(
        family, tmp_path, [8], train_loader={"name": "finetuning", "dataset": dataset}, max_duration="2ep"
    )
    assert exit_codes([unbroken, broken, broken, broken]) == [0, 143, 0, 0]
    assert_same_run(tmp_path)
    assert names_in(tmp_path / "run/checkpoints") == ["ep1-ba8", "ep2-ba12", "latest"]


@pytest.mark.slow
@pytest.mark.parametrize("kept_bins", [None, 0])
def test_packed_shards_resume_exactly_or_say_what_is_left_out(tmp_path, recwarn, kept_bins):
    with MDSWriter(out=str(tmp_path / "mds"), columns={"prompt": "str", "response": "str"}) as writer:
        for number in range(288):
            writer.write({"prompt": f"{number} twice is ", "response": str(2 * number)})
    dataset = {"local": str(tmp_path / "copy"), "remote": str(tmp_path / "mds"), "max_seq_len": 32}
    dataset |= {"packing_ratio": 3.0, "max_leftover_bins_to_keep": kept_bins}
    unbroken, broken = twelve_steps(
        "llama", tmp_path, [8], train_loader={"name": "finetuning", "dataset": dataset}
    )
    assert exit_codes([unbroken, broken, broken]) == [0, 143, 0]
    assert any("had held back" in str(warning.message) for warning in recwarn) == (kept_bins is None)
    if kept_bins == 0:
        assert_same_run(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(counted(folder))
    return folder / "run"


def counted(folder, **changes):
    settings = {"max_duration": "2ba", "code_paths": CODE_PATHS, "callbacks": {"count_steps": {}}}
    return tiny_config("llama", folder, **{**settings, **changes})


@pytest.fixture
def again(finished, tmp_path):
    """Makes configs for a copy of the finished run, whose corpus has moved."""
    shutil.copytree(finished, tmp_path / "run", symlinks=True)
    return lambda **changes: counted(tmp_path, tokenizer__name=str(finished.parent / "tokenizer"), **changes)


@pytest.mark.slow
def test_a_finished_run_says_so_and_a_longer_one_continues(again, tmp_path, caplog):
    before = contents(tmp_path / "run/checkpoints/latest")
    with caplog.at_level(logging.INFO, "foundry_ext"):
        logging.getLogger("foundry_ext").addHandler(caplog.handler)
        train(again())
        logging.getLogger("foundry_ext").removeHandler(caplog.handler)
    assert "finished" in caplog.text
    assert contents(tmp_path / "run/checkpoints/latest") == before

    trainer = train(again(max_duration="3ba", device_train_microbatch_size=2, save_num_checkpoints_to_keep=1))
    assert step_metrics(tmp_path / "run", "step") == [1, 2, 3]
    assert [each.count for each in trainer.state.callbacks if hasattr(each, "count")] == [3]
    assert names_in(tmp_path / "run/checkpoints") == ["ep0-ba3", "latest"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"seed": 3, "optimizer__lr": 0.5},
            r"optimizer\.lr was 0\.001 and is now 0\.5; seed was 17 and is now 3",
        ),
        ({"autoresume": False}, "already has checkpoints, up to step 2.*autoresume: true"),
        ({"autoresume": True, "save_weights_only": True}, "save_weights_only leaves out"),
        ({"save_filename": "../ba{batch}"}, "inside save_folder"),
    ],
)
def test_a_run_that_would_harm_the_saved_one_is_refused(again, tmp_path, changes, message):
    def files():
        return {path: content for path, content in contents(tmp_path / "run").items() if path.name != ".lock"}

    before = files()
    with pytest.raises(ConfigError, match=message):
        train(again(max_duration="3ba", **changes))
    assert files() == before


def test_edited_text_is_refused(again, tmp_path):
    config = again(max_duration="3ba")
    with (tmp_path / "corpus.jsonl").open("a") as corpus:
        corpus.write(json.dumps({"text": "one more"}) + "\n")
    with pytest.raises(ConfigError, match=r"train_loader\.dataset\.path"):
        train(config)


@pytest.mark.slow
def test_save_overwrite_starts_over_and_the_new_run_is_the_one_resumed(again, tmp_path):
    train(again(save_overwrite=True, seed=5, max_duration="1ba", save_num_checkpoints_to_keep=1))
    assert names_in(tmp_path / "run/checkpoints") == ["ep0-ba1", "ep0-ba2", "latest"]
    assert train(again(seed=5, max_duration="1ba")).state.load_path.endswith("ep0-ba1")


@pytest.mark.slow
def test_foundrys_names_and_intervals(tmp_path):
    names = {"save_filename": "{run_name}-ba{batch}-rank{rank}.pt", "save_latest_filename": "last-{rank}.pt"}
    folder = {"run_name": "r", "save_folder": str(tmp_path / "{run_name}-saves")}
    train(counted(tmp_path, max_duration="5ba", save_interval="2ba", **names, **folder))
    assert names_in(tmp_path / "r-saves") == [
        "last-0.pt",
        "r-ba2-rank0.pt",
        "r-ba4-rank0.pt",
        "r-ba5-rank0.pt",
    ]


@pytest.mark.slow
def test_state_that_needs_pickle_is_left_out_only_on_request(tmp_path):
    def config(opaque_from, **changes):
        callbacks = {"count_steps": {"opaque_from": opaque_from}}
        return counted(tmp_path, callbacks=callbacks, save_interval="1ba", **changes)

    remedy = "add state/callbacks/CountSteps to save_ignore_keys"
    with pytest.raises(CheckpointError, match=remedy):
        train(config(0))
    assert not names_in(tmp_path / "run/checkpoints")
    with pytest.raises(CheckpointError, match=remedy):
        train(config(1))
    with pytest.raises(ConfigError, match="CountSteps could not be saved"):
        train(config(1))
    trainer = train(config(1, save_ignore_keys=["state/callbacks/CountSteps"]))
    assert trainer.state.load_path.endswith("ep0-ba1") and trainer.state.timestamp.batch == 2


@pytest.mark.parametrize(
    "changes",
    [{"callbacks": {"count_steps": {"key": "other"}}}, {"optimizer": {"name": "adafactor", "lr": 0.1}}],
)
def test_a_refusal_gives_the_settings_that_go_on_without_the_state(again, changes):
    config = again(max_duration="3ba", **changes)
    with pytest.raises(ConfigError, match=r"CountSteps failed to load|optimizer\.name was") as refusal:
        train(config)
    words = shlex.split(str(refusal.value).partition("the same command:")[2])
    settings = {key: yaml.safe_load(value) for key, value in (word.split("=", 1) for word in words)}
    train(config | settings)
    assert [line["step"] for line in curve(Path(settings["run_dir"]))] == [3]


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({"model__config_overrides__hidden_size": 8}, ["model.config_overrides.hidden_size"]),
        ({"train_loader__dataset__shuffle_seed": 1}, ["train_loader.dataset.shuffle_seed"]),
        ({"global_train_batch_size": 16}, ["global_train_batch_size"]),
        ({"seed": 17, "device": "xla", "parallelism__tensor": 2, "precision": "amp_bf16"}, []),
        ({"model__init_device": "meta", "model__use_auth_token": True, "train_loader__num_workers": 2}, []),
    ],
)
def test_only_what_changes_the_arithmetic_is_refused(tmp_path, changes, refused):
    assert list(breaking_changes(counted(tmp_path), parse_config(counted(tmp_path, **changes)))) == refused
