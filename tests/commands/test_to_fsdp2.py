import copy
import json
import logging
import os
import re
import warnings

import pytest
import yaml

from foundry_ext import convert_config_to_fsdp2
from foundry_ext.commands.to_fsdp2 import convert_file
from foundry_ext.config import load_config
from foundry_ext.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ACCELERATE = """\
# Eight cards, één node
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
downcast_bf16: 'no'
fsdp_config:
    fsdp_backward_prefetch: BACKWARD_PRE  # was faster
    # wrap by layer
    fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
    fsdp_forward_prefetch: false
    fsdp_sharding_strategy: SHARD_GRAD_OP   # ZeRO-2
    fsdp_state_dict_type: SHARDED_STATE_DICT
    fsdp_sync_module_states: true
    fsdp_use_orig_params: true

# machines
main_process_ip: null
mixed_precision: bf16
num_processes: 8
tpu_env: []
use_cpu: false
"""
CONVERTED = """\
# Eight cards, één node
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
downcast_bf16: 'no'
fsdp_config:
    fsdp_version: 2
    # was faster
    # wrap by layer
    fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
    fsdp_reshard_after_forward: false       # ZeRO-2
    fsdp_state_dict_type: SHARDED_STATE_DICT

# machines
main_process_ip: null
mixed_precision: bf16
num_processes: 8
tpu_env: []
use_cpu: false
"""
FOUNDRY = """\
variables: {recompute: true}
model: {name: hf_llama, flavor: debug}
tokenizer: {name: any}
train_loader: {name: text, dataset: {path: corpus}}
optimizer: {name: decoupled_adamw}
scheduler: {name: cosine_with_warmup, t_warmup: 1ba}

# FSDP
fsdp_config:
  sharding_strategy: HYBRID_SHARD
  data_parallel_shard_degree: 4  # one node
  mixed_precision: PURE
  activation_checkpointing: ${variables.recompute}
  limit_all_gathers: true

tp_config:
  strategy: ffn
  tensor_parallel_degree: 2
max_seq_len: 8
max_duration: 2ba
global_train_batch_size: 8
"""


def converted(**block):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = convert_config_to_fsdp2({"fsdp_config": block})
    return result["fsdp_config"], "\n".join(str(warning.message) for warning in caught)


@pytest.fixture
def source(tmp_path):
    file = tmp_path / "accelerate.yaml"
    file.write_text(ACCELERATE, encoding="utf-8")
    return file


@pytest.mark.parametrize("key", ["fsdp_sharding_strategy", "fsdp_reshard_after_forward"])
@pytest.mark.parametrize(
    ("name", "number", "reshards", "advice"),
    [
        ("FULL_SHARD", 1, True, None),
        ("SHARD_GRAD_OP", 2, False, None),
        ("NO_SHARD", 3, False, "MULTI_GPU"),
        ("HYBRID_SHARD", 4, True, "parallelism.replicate"),
        ("HYBRID_SHARD_ZERO2", 5, False, "parallelism.replicate"),
    ],
)
def test_strategies_in_every_spelling(key, name, number, reshards, advice):
    for spelling in (name, name.lower(), number, str(number)):
        block, said = converted(**{key: spelling})
        assert block == {"fsdp_reshard_after_forward": reshards, "fsdp_version": 2}
        assert block["fsdp_reshard_after_forward"] is reshards
        assert (name in said and advice in said) if advice else said == ""


def test_the_strategy_wins_over_the_flag_as_it_does_under_fsdp1():
    block, said = converted(fsdp_reshard_after_forward=True, fsdp_sharding_strategy="SHARD_GRAD_OP")
    assert block == {"fsdp_reshard_after_forward": False, "fsdp_version": 2}
    assert "fsdp_sharding_strategy decides" in said


def test_dropped_and_unknown_keys_are_reported():
    removed = ["fsdp_backward_prefetch", "fsdp_sync_module_states", "fsdp_use_orig_params"]
    block, said = converted(
        **dict.fromkeys(removed, True), fsdp_forward_prefetch=True, fsdp_ofload_params=True
    )
    assert block == {"fsdp_ofload_params": True, "fsdp_version": 2}
    assert all(f"{key} (removed" in said for key in removed)
    assert "fsdp_forward_prefetch (not implemented" in said
    assert "Did you mean 'fsdp_offload_params'?" in said


def test_local_state_dict_becomes_sharded():
    block, said = converted(fsdp_state_dict_type="LOCAL_STATE_DICT")
    assert block["fsdp_state_dict_type"] == "SHARDED_STATE_DICT"
    assert "save it again" in said


def test_the_argument_is_left_alone():
    config = yaml.safe_load(ACCELERATE)
    before = copy.deepcopy(config)
    assert convert_config_to_fsdp2(config) == yaml.safe_load(CONVERTED)
    assert config == before


@pytest.mark.parametrize(
    ("config", "notice"),
    [
        ({"num_processes": 2}, "no fsdp_config"),
        ({"fsdp_config": {}}, "no fsdp_config"),
        ({"fsdp_config": {"fsdp_version": 2, "fsdp_use_orig_params": True}}, "already at version 2"),
    ],
)
def test_nothing_to_convert_is_said(config, notice, caplog):
    with caplog.at_level(logging.INFO, "foundry_ext"):
        assert convert_config_to_fsdp2(config) == config
    assert notice in caplog.text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_keeps_its_comments_order_and_line_ends_and_is_converted_once(source, newline):
    source.write_bytes(ACCELERATE.replace("\n", newline).encode())
    source.chmod(0o640)
    for _ in range(2):
        convert_file(str(source), None, overwrite=True)
        assert source.read_bytes().decode() == CONVERTED.replace("\n", newline)
    assert source.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "text",
    [
        "fsdp_config: {fsdp_sharding_strategy: 2, fsdp_use_orig_params: true}  # flow",
        "fsdp_config:\n  fsdp_version: 1\n  fsdp_reshard_after_forward: 'SHARD_GRAD_OP'",
        "fsdp_config:\n  fsdp_use_orig_params:\n  fsdp_sharding_strategy:\n    SHARD_GRAD_OP\n",
        "# head\n---\nfsdp_config:\n  fsdp_sharding_strategy: 2 # a\n  fsdp_use_orig_params: true # b\n# c\n",
        json.dumps({"fsdp_config": {"fsdp_sharding_strategy": 2}}),
    ],
)
def test_other_ways_to_write_the_block(source, text):
    source.write_text(text)
    convert_file(str(source), None, overwrite=True)
    assert re.findall("#.*", source.read_text()) == re.findall("#.*", text)
    read = json.loads if text.startswith("{") else yaml.safe_load
    assert read(source.read_text()) == {
        "fsdp_config": {"fsdp_reshard_after_forward": False, "fsdp_version": 2}
    }


@pytest.mark.parametrize(
    ("text", "output", "overwrite", "message"),
    [
        (ACCELERATE, None, False, "Give --output_file, or --overwrite"),
        (ACCELERATE, "taken.yaml", False, "taken.yaml already exists"),
        (ACCELERATE, "accelerate.yaml", False, "already exists"),
        (ACCELERATE, "absent/new.yaml", False, "can't be written"),
        ("# nothing\n", "new.yaml", False, "the file is empty"),
        (ACCELERATE.replace("SHARD_GRAD_OP", "FULL_SHRAD"), None, True, r"yaml:10: .*mean 'FULL_SHARD'"),
        (
            "base: &base {fsdp_sharding_strategy: 1}\nfsdp_config:\n  <<: *base\n",
            None,
            True,
            "without aliases",
        ),
    ],
)
def test_a_refusal_changes_no_file(source, tmp_path, text, output, overwrite, message):
    source.write_text(text, encoding="utf-8")
    (tmp_path / "taken.yaml").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ConfigError, match=message):
        convert_file(str(source), output and str(tmp_path / output), overwrite)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="no such file"):
        convert_file(str(tmp_path / "absent.yaml"), None, overwrite=True)


def test_a_failed_write_leaves_the_old_file_whole(source, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ConfigError, match="No space left"):
        convert_file(str(source), None, overwrite=True)
    assert list(tmp_path.iterdir()) == [source]
    assert source.read_text(encoding="utf-8") == ACCELERATE


def test_accelerate_accepts_the_output(source, tmp_path, monkeypatch):
    from accelerate import FullyShardedDataParallelPlugin
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils.launch import prepare_multi_gpu_env

    source.write_text(ACCELERATE.replace("SHARDED_STATE", "LOCAL_STATE"), encoding="utf-8")
    output = tmp_path / "fsdp2.yaml"
    convert_file(str(source), str(output), overwrite=False)

    # The launcher's own way from a file to the plugin goes through the environment.
    parser = launch_command_parser()
    args, *_ = _validate_launch_command(parser.parse_args(["--config_file", str(output), "train.py"]))
    args.main_process_port, args.machine_rank = 0, 0
    for name, value in prepare_multi_gpu_env(args).items():
        if name.startswith("FSDP_"):
            monkeypatch.setenv(name, value)
    plugin = FullyShardedDataParallelPlugin()
    assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, False)
    assert plugin.state_dict_type.name == "SHARDED_STATE_DICT"


def test_a_foundry_yaml_gets_our_keys_and_means_the_same(tmp_path):
    old, new = tmp_path / "old.yaml", tmp_path / "new.yaml"
    old.write_text(FOUNDRY)
    with pytest.warns(UserWarning, match="fsdp_config.mixed_precision"):
        convert_file(str(old), str(new), overwrite=False)

    text = new.read_text()
    assert "activation_checkpointing: ${variables.recompute}\n\n# FSDP\nparallelism:\n" in text
    assert re.search(r"\n  shard: 4 +# one node\n", text)
    assert "fsdp_config" not in text and "tp_config" not in text
    with warnings.catch_warnings(action="error"):
        config = load_config(new)
    assert config == load_config(old)
    assert (config.parallelism.replicate, config.parallelism.shard, config.parallelism.tensor) == (-1, 4, 2)

    convert_file(str(new), None, overwrite=True)
    assert new.read_text() == text
