import dataclasses
import datetime
import json
import math
import pickle
from collections import deque

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from composer.core import Time

from foundry_ext.checkpoint.load.reader import read_box
from foundry_ext.checkpoint.ranks import Ranks
from foundry_ext.checkpoint.save.writer import StagingBuffers
from foundry_ext.checkpoint.state_tree import NotPlainData, decode, drop_matching, encode, tensor_key
from foundry_ext.checkpoint.storage.catalog import read_manifest
from foundry_ext.checkpoint.storage.manifest import DamagedCheckpoint, FileRecord
from foundry_ext.checkpoint.storage.stores import LocalStore
from foundry_ext.errors import CheckpointError
from foundry_ext.parallel.local_shards import Box
from tests.support.checkpoints import Payload, opened, save_step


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
    weight, buffers = torch.ones(4), StagingBuffers()
    [first] = buffers.copy({("w",): weight}, Ranks())
    weight += 1
    assert first.data.tolist() == [1] * 4
    [second] = buffers.copy({("w",): weight}, Ranks())
    assert second.data.tolist() == [2] * 4 and second.data.data_ptr() == first.data.data_ptr()


def forge(folder, file, content):
    """Change a file and the manifest to match, as someone who means harm would."""
    manifest = read_manifest(LocalStore(folder), "")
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


def test_a_tensor_file_can_run_no_code(tmp_path):
    save_step(tmp_path, 1)
    torch.save(Payload(tmp_path / "ran"), tmp_path / "payload")
    index = pickle.loads((tmp_path / "ba1" / ".metadata").read_bytes())
    [location] = index.storage_data.values()
    location.length = (tmp_path / "payload").stat().st_size
    forge(tmp_path / "ba1", ".metadata", pickle.dumps(index))
    forge(tmp_path / "ba1", "__0_0.distcp", (tmp_path / "payload").read_bytes())
    with pytest.raises(DamagedCheckpoint, match="not a plain tensor"):
        read_box(opened(tmp_path / "ba1").state["model"]["w"])
    assert not (tmp_path / "ran").exists()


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
