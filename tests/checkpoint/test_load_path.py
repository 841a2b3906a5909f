import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from composer import Trainer
from composer.models import HuggingFaceModel
from composer.optim import DecoupledAdamW
from transformers import AutoConfig, AutoModelForCausalLM

from foundry_ext import train
from foundry_ext.checkpoint.load.reader import read_box
from foundry_ext.errors import CheckpointError, ConfigError
from tests.support.checkpoints import Payload, opened
from tests.support.runs import step_metrics, tiny_config


def load(tmp_path, path, family="llama", **changes):
    """The state of a run that has loaded `path` and taken no step."""
    settings = {"only_composer_checkpoint": True, "save_num_checkpoints_to_keep": 0, **changes}
    return train(tiny_config(family, tmp_path, load_path=str(path), **settings)).state


def weights(state):
    return state.model.model.state_dict()


def stored_weights(location):
    return {name: read_box(stored) for name, stored in opened(location).state["model"].items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    train(tiny_config("llama", folder, max_duration="3ba", save_interval="2ba"))
    return folder / "run"


@pytest.mark.slow
def test_load_path_continues_with_the_new_settings_until_the_run_has_its_own(source, tmp_path):
    config = tiny_config(
        "llama", tmp_path, load_path=str(source / "checkpoints/ep0-ba2"), optimizer__lr=0.004
    )
    train({**config, "max_duration": "3ba"})
    assert step_metrics(tmp_path / "run", "loss") == step_metrics(source, "loss")[2:]
    assert step_metrics(tmp_path / "run", "lr") == [0.004]
    assert train({**config, "max_duration": "3ba"}).state.load_path == str(
        tmp_path / "run/checkpoints/ep0-ba3"
    )


def test_load_weights_only(source, tmp_path):
    state = load(tmp_path, source, load_weights_only=True)
    torch.testing.assert_close(weights(state), stored_weights(source), rtol=0, atol=0)
    assert state.timestamp.batch == 0 and not state.optimizers[0].state


def test_load_ignore_keys(source, tmp_path):
    with pytest.raises(ConfigError, match="state/optimisers matches nothing"):
        load(tmp_path, source, load_ignore_keys=["state/optimisers"])
    state = load(
        tmp_path, source, load_ignore_keys=["state/timestamp", "*model.norm*", "state/train_metrics"]
    )
    assert state.timestamp.batch == 0
    assert len(state.optimizers[0].state) == len(list(state.model.parameters())) - 1
    saved = stored_weights(source)
    assert [name for name, now in weights(state).items() if not now.equal(saved[name])] == [
        "model.norm.weight"
    ]


def test_an_optimizer_that_cannot_be_restored_is_left_out_only_on_request(source, tmp_path):
    other = {"optimizer": {"name": "adafactor", "lr": 0.01}}
    with pytest.raises(
        CheckpointError, match=r"state of DecoupledAdamW.*add state/optimizers to load_ignore"
    ):
        load(tmp_path, source, **other)
    state = load(tmp_path, source, load_ignore_keys=["state/optimizers"], **other)
    assert state.timestamp.batch == 3 and not state.optimizers[0].state


def test_weights_that_do_not_fit(source, tmp_path):
    with pytest.raises(CheckpointError, match=r"gate_proj\.weight is \[128, 64\] there and \[32, 64\] here"):
        load(tmp_path, source, model__config_overrides={"intermediate_size": 32})
    deeper = {"model__config_overrides": {"num_hidden_layers": 3}}
    with pytest.raises(CheckpointError, match=r"lacks model\.layers\.2.*load_strict_model_weights: false"):
        load(tmp_path, source, **deeper)
    with pytest.warns(UserWarning, match=r"lacks model\.layers\.2"):
        state = load(tmp_path, source, load_strict_model_weights=False, **deeper)
    assert weights(state)["lm_head.weight"].equal(stored_weights(source)["lm_head.weight"])


def test_a_wrong_path_is_explained(source, tmp_path):
    with pytest.raises(CheckpointError, match=r"no checkpoint at .*Did you mean 'ep0-ba2'"):
        load(tmp_path, source / "checkpoints/ep0-ba2.pt")
    with pytest.raises(CheckpointError, match="pretrained_model_name_or_path"):
        load(tmp_path, source / "hf")
    with pytest.raises(CheckpointError, match="not a checkpoint"):
        load(tmp_path, source / "config.yaml")


@pytest.mark.parametrize(
    ("changes", "has_time"),
    [({"save_weights_only": True}, False), ({"save_ignore_keys": ["*/optimizers"]}, True)],
)
def test_saving_less(source, tmp_path, changes, has_time):
    load(tmp_path, source, save_num_checkpoints_to_keep=-1, **changes)
    state = opened(tmp_path / "run").state
    assert "optimizers" not in state and ("timestamp" in state) == has_time
    torch.testing.assert_close(stored_weights(tmp_path / "run"), stored_weights(source), rtol=0, atol=0)
    elsewhere = {"run_dir": str(tmp_path / "next")}
    with pytest.raises(CheckpointError, match=r"no optimizer's state.*load_weights_only: true"):
        load(tmp_path, tmp_path / "run", **elsewhere)
    load(tmp_path, tmp_path / "run", load_ignore_keys=["state/optimizers"], **elsewhere)


@pytest.fixture(scope="module")
def stock(source, tmp_path_factory):
    """Two steps of plain Composer, saved as one file and, as its sharded saves are, by torch."""
    folder = tmp_path_factory.mktemp("stock")
    model = HuggingFaceModel(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source / "hf")))
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(3, 67).view(8, 8)]
    trainer = Trainer(
        model=model,
        optimizers=DecoupledAdamW(model.parameters(), lr=1e-3),
        train_dataloader=torch.utils.data.DataLoader(rows, batch_size=2),
        max_duration="2ba",
        save_folder=str(folder),
        progress_bar=False,
        device="cpu",
    )
    trainer.fit()
    trainer.save_checkpoint(str(folder / "packed.tar.gz"))
    trainer.save_checkpoint(str(folder / "packed.pt.gz"))
    dcp.save({"state": trainer.state.state_dict()}, checkpoint_id=folder / "sharded", no_dist=True)
    trainer.close()
    return folder, trainer.state


@pytest.mark.slow
@pytest.mark.parametrize("name", ["latest-rank{rank}.pt", "packed.tar.gz", "packed.pt.gz", "sharded"])
def test_stock_composer_checkpoints_load(stock, tmp_path, name):
    folder, theirs = stock
    ours = load(tmp_path, folder / name)
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=0)
    states = [[run.optimizers[0].state[each] for each in run.model.parameters()] for run in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert ours.timestamp.batch == 2


@pytest.mark.slow
def test_a_run_that_stock_foundry_began_is_resumed(stock, tmp_path):
    shutil.copytree(stock[0], tmp_path / "saves", symlinks=True)
    train(tiny_config("llama", tmp_path, save_folder=str(tmp_path / "saves"), save_num_checkpoints_to_keep=1))
    assert step_metrics(tmp_path / "run", "step") == [3, 4]
    assert (tmp_path / "saves/latest-rank0.pt").exists() and (tmp_path / "saves/sharded/.metadata").exists()


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_a_stock_checkpoint_runs_code_only_when_trusted(stock, tmp_path, sharded):
    content = {"state": {**stock[1].state_dict(), "callbacks": {"Some": Payload(tmp_path / "ran")}}}
    if sharded:
        dcp.save(content, checkpoint_id=tmp_path / "foreign", no_dist=True)
    else:
        torch.save(content, tmp_path / "foreign")
    with pytest.raises(CheckpointError, match="load_trust_pickle: true"):
        load(tmp_path, tmp_path / "foreign")
    assert not (tmp_path / "ran").exists()
    assert load(tmp_path, tmp_path / "foreign", load_trust_pickle=True).timestamp.batch == 2
    assert (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_truncated_stock_checkpoint_is_named(stock, tmp_path):
    (tmp_path / "half.pt").write_bytes((stock[0] / "latest-rank0.pt").read_bytes()[:50_000])
    with pytest.raises(CheckpointError, match=r"half\.pt is truncated"):
        load(tmp_path, tmp_path / "half.pt")
