import dataclasses
import datetime
import fractions
import io
import json
import math
import pickle
from collections import deque

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from composer.core import Time, Timestamp
from safetensors.torch import load_file

from foundry_ext import train
from foundry_ext.checkpoint.load.composer_format import open_composer
from foundry_ext.checkpoint.load.reader import read_box
from foundry_ext.checkpoint.save.writer import stage
from foundry_ext.checkpoint.state_tree import NotPlainData, decode, drop_matching, encode, tensor_key
from foundry_ext.checkpoint.storage.catalog import read_manifest
from foundry_ext.checkpoint.storage.manifest import DamagedCheckpoint, FileRecord
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.errors import CheckpointError, ConfigError
from foundry_ext.parallel.local_shards import Box
from foundry_ext.parallel.ranks import Ranks
from tests.support.checkpoints import Payload, opened, save_step
from tests.support.runs import tiny_config
from tests.support.stand_ins import saved_model


@dataclasses.dataclass
class Schedule:
    index: int
    duration: Time


def round_trip(value):
    tensors = {}
    text = json.dumps(encode(value, ("root",), tensors), allow_nan=False)
    return decode(json.loads(text), {tensor_key(path): tensor for path, tensor in tensors.items()}.get)


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, 0.1 + 0.2, None, True, "x"], "b": (1, (2, 3)), "c": -math.inf},
        {1: "keys", (2, 3): "that aren't strings", "$": "or look like a tag"},
        {3, 4},
        deque([1, 2], maxlen=5),
        b"\x00\xff",
        datetime.timedelta(days=40, microseconds=1),
        Time.from_timestring("0.5dur"),
        2**70,
    ],
)
def test_plain_state_survives_json(value):
    restored = round_trip(value)
    assert restored == value and type(restored) is type(value)


def test_arrays_tensors_and_dataclasses_survive():
    tensor, array = torch.arange(3), np.arange(6, dtype=np.uint32).reshape(2, 3)
    restored = round_trip([tensor, array, Schedule(2, Time.from_timestring("7tok"))])
    assert restored[0] is tensor
    np.testing.assert_array_equal(restored[1], array, strict=True)
    assert (restored[2].index, restored[2].duration) == (2, "7tok")


def test_other_objects_are_refused_by_path():
    with pytest.raises(NotPlainData, match="root/deep/0 is a function"):
        round_trip({"deep": [round_trip]})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_opens_our_checkpoints(tmp_path):
    model = {"a.weight": torch.randn(5, 3).T, "b": torch.tensor(7), "c": torch.randn(4).bfloat16()}
    uri = save_step(tmp_path, 1, model=model)
    loaded = {"model": {name: torch.zeros_like(tensor) for name, tensor in model.items()}}
    dcp.load(loaded, checkpoint_id=uri)
    torch.testing.assert_close(loaded["model"], model, rtol=0, atol=0)
    assert torch.equal(
        read_box(opened(uri).state["model"]["a.weight"], Box((1, 2), (2, 3))), model["a.weight"][1:, 2:]
    )


def test_a_snapshot_is_safe_from_later_steps_and_reuses_its_memory():
    weight, buffers = torch.ones(4), {}
    [first] = stage({("w",): weight}, buffers, Ranks())
    weight += 1
    assert first.data.tolist() == [1] * 4
    [second] = stage({("w",): weight}, buffers, Ranks())
    assert second.data.tolist() == [2] * 4 and second.data.data_ptr() == first.data.data_ptr()


def forge(folder, file, content):
    """Change a file and the manifest to match, as someone who means harm would."""
    manifest = read_manifest(Store(folder, None), "")
    if content is not None:
        (folder / file).write_bytes(content)
    manifest.files[file] = FileRecord.of_bytes(content or b"")
    (folder / "manifest.json").write_bytes(manifest.to_bytes())


def test_the_pickled_index_can_run_no_code(tmp_path):
    save_step(tmp_path, 1)
    forge(tmp_path / "ba1", ".metadata", pickle.dumps(Payload(tmp_path / "ran")))
    with pytest.raises(CheckpointError, match=r"\.metadata.*mkdir.*load_trust_pickle: true"):
        opened(tmp_path / "ba1")
    assert not (tmp_path / "ran").exists()


def replace_tensor(folder, content):
    index = pickle.loads((folder / ".metadata").read_bytes())
    [location] = index.storage_data.values()
    location.length = len(content)
    forge(folder, ".metadata", pickle.dumps(index))
    forge(folder, "__0_0.distcp", content)


def saved_bytes(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def test_a_tensor_file_can_run_no_code(tmp_path):
    save_step(tmp_path, 1)
    replace_tensor(tmp_path / "ba1", saved_bytes(Payload(tmp_path / "ran")))
    with pytest.raises(DamagedCheckpoint, match="not a plain tensor"):
        read_box(opened(tmp_path / "ba1").state["model"]["w"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("stored", [torch.ones(3, 3), torch.ones(12), torch.ones(3, 4).half(), [1.0]])
def test_a_tensor_that_is_smaller_than_the_index_says_is_not_read_past_its_end(tmp_path, stored):
    save_step(tmp_path, 1)
    replace_tensor(tmp_path / "ba1", saved_bytes(stored))
    with pytest.raises(DamagedCheckpoint, match="not a plain tensor"):
        read_box(opened(tmp_path / "ba1").state["model"]["w"])


def test_every_kind_of_tensor_is_read_without_torchs_unpickler(tmp_path, monkeypatch):
    types = (torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool, torch.uint32)
    model = {str(dtype): (9 * torch.rand(5, 3)).to(dtype).T for dtype in types} | {
        "scalar": torch.tensor(2.5)
    }
    uri = save_step(tmp_path, 1, model=model)
    monkeypatch.setattr(torch, "load", None)
    monkeypatch.setattr(torch._weights_only_unpickler, "Unpickler", None)
    loaded = {name: read_box(tensor) for name, tensor in opened(uri).state["model"].items()}
    assert all(torch.equal(loaded[name], tensor) for name, tensor in model.items())


@pytest.mark.parametrize("is_zip", [True, False])
def test_both_of_torchs_formats_are_read_without_its_unpickler(tmp_path, monkeypatch, is_zip):
    whole = torch.randn(6, 4)
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),  # In the older format, what follows is not aligned.
        "whole": whole,
        "view": whole[2:, 1::2].T,
        "half": torch.nn.Parameter(whole.bfloat16()),
        "empty": torch.ones(0, 2),
        "layer": torch.nn.Linear(2, 3).state_dict(),
    }
    others = {"time": Time(3, "ba"), "rng": np.arange(4, dtype=np.uint32), "kinds": [{1}, b"\xff", b""]}
    saved = {"state": {"model": {}, "tensors": tensors, "others": others, "at": Timestamp(batch=2)}}
    torch.save(saved, tmp_path / "stock.pt", _use_new_zipfile_serialization=is_zip)
    monkeypatch.setattr(torch, "load", None)
    state = open_composer(Store(tmp_path / "stock.pt", None), trust_pickle=False).state
    torch.testing.assert_close(state["tensors"], tensors, rtol=0, atol=0)
    np.testing.assert_equal(state["others"], others)
    assert state["at"].batch == 2

    (tmp_path / "cut.pt").write_bytes((tmp_path / "stock.pt").read_bytes()[:-30])
    with pytest.raises(DamagedCheckpoint, match="is truncated"):
        open_composer(Store(tmp_path / "cut.pt", None), trust_pickle=False)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_weights_load_and_run_code_only_when_trusted(tmp_path, is_zip):
    folder = saved_model(tmp_path, "llama")
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()

    def loaded(content, **settings):
        torch.save(content, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
        model = {"name": "hf_llama", "pretrained_model_name_or_path": str(folder)}
        settings |= {"only_composer_checkpoint": True, "save_num_checkpoints_to_keep": 0}
        found = train(tiny_config("llama", tmp_path, model=model, **settings)).state.model.model.state_dict()
        return {name: found[name] for name in weights}

    torch.testing.assert_close(loaded(weights), weights, rtol=0, atol=0)
    foreign = {**weights, "extra": Payload(tmp_path / "ran")}
    with pytest.raises(ConfigError, match=r"pytorch_model\.bin.*mkdir.*load_trust_pickle: true"):
        loaded(foreign)
    assert not (tmp_path / "ran").exists()
    foreign = {**weights, "extra": fractions.Fraction(1, 3)}
    torch.testing.assert_close(loaded(foreign, load_trust_pickle=True), weights, rtol=0, atol=0)


def test_a_manifest_cannot_name_files_outside(tmp_path):
    save_step(tmp_path, 1)
    forge(tmp_path / "ba1", "assets/../../elsewhere", None)
    with pytest.raises(DamagedCheckpoint, match="outside the checkpoint"):
        opened(tmp_path / "ba1")


@pytest.mark.parametrize(
    ("glob", "dropped"),
    [
        ("state/model/model.lm_head.weight", {"head"}),
        ("state/model/lm_head.weight", {"head"}),
        ("state/model/model.base_model.model.lm_head.base_layer.weight", {"head"}),
        ("*lm_head*", {"head", "moment"}),
        ("state/optimizers/*/state/model.lm_head.weight/exp_avg", {"moment"}),
        ("state/timestamp", {"time"}),
        ("rng", {"seed"}),
        ("state/timestamps", set()),
    ],
)
def test_ignore_keys_are_spelled_as_for_composer(glob, dropped):
    state = {
        "model": {"lm_head.weight": "head", "model.norm.weight": "norm"},
        "optimizers": {"AdamW": {"state": {"lm_head.weight": {"exp_avg": "moment"}}}},
        "timestamp": "time",
        "rng": "seed",
    }
    before = set(torch.utils._pytree.tree_leaves(state))
    assert drop_matching(state, [glob]) == ([] if dropped else [glob])
    assert before - set(torch.utils._pytree.tree_leaves(state)) == dropped
