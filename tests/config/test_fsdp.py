import dataclasses
import warnings

import pytest

from foundry_ext.config import ParallelismConfig, parse_config
from tests.support.configs import VALID, load, mistakes


def translated(folder, text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = load(folder, VALID + text)
        assert parse_config(config.to_dict()) == config  # and says nothing a second time
    return config, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("block", "layout"),
    [
        ("{}", {}),
        ("{sharding_strategy: FULL_SHARD}", {}),
        (
            "{sharding_strategy: shard_grad_op, cpu_offload: true}",
            {"reshard_after_forward": False, "cpu_offload": True},
        ),
        (
            "{fsdp_sharding_strategy: 2, fsdp_offload_params: true}",
            {"reshard_after_forward": False, "cpu_offload": True},
        ),
        ("{fsdp_version: 2, fsdp_reshard_after_forward: false}", {"reshard_after_forward": False}),
        ("{sharding_strategy: NO_SHARD}", {"replicate": -1, "shard": 1}),
        ("{fsdp_reshard_after_forward: NO_SHARD}", {"replicate": -1, "shard": 1}),
        ("{sharding_strategy: HYBRID_SHARD, data_parallel_shard_degree: 8}", {"replicate": -1, "shard": 8}),
        (
            "{sharding_strategy: _HYBRID_SHARD_ZERO2, data_parallel_replicate_degree: 2}",
            {"replicate": 2, "shard": -1, "reshard_after_forward": False},
        ),
        ("{sharding_strategy: FULL_SHARD}\ntp_config: {tensor_parallel_degree: 4}", {"tensor": 4}),
        ("{data_parallel_shard_degree: 2}\nparallelism: {pipeline: 2}", {"shard": 2, "pipeline": 2}),
    ],
)
def test_both_spellings_become_our_layout(tmp_path, block, layout):
    config, said = translated(tmp_path, f"fsdp_config: {block}\n")
    assert config.parallelism.model_dump() == ParallelismConfig(**layout).model_dump()
    assert (config.fsdp_config, config.tp_config, said) == (None, None, [])


@pytest.mark.parametrize(
    "key", ["activation_checkpointing", "fsdp_activation_checkpointing", "xla_fsdp_grad_ckpt"]
)
def test_activation_checkpointing_is_carried_over(tmp_path, key):
    assert translated(tmp_path, f"fsdp_config: {{{key}: true}}\n")[0].activation_checkpointing is True


def test_each_key_of_composers_is_used_or_reported_once(tmp_path):
    from composer.utils import FSDPConfig

    block = {field.name: field.default for field in dataclasses.fields(FSDPConfig) if field.init}
    config, (said,) = translated(tmp_path, f"fsdp_config: {block}\n".replace("None", "null"))
    reported = [
        word.strip(",:").removeprefix("fsdp_config.") for word in said.split() if "fsdp_config." in word
    ]
    used = {"activation_checkpointing", "cpu_offload", "sharding_strategy"}
    used |= {"data_parallel_shard_degree", "data_parallel_replicate_degree"}
    assert sorted(reported) == sorted(block.keys() - used)
    assert config.parallelism.shard == -1


def test_our_key_wins_and_says_so(tmp_path):
    config, said = translated(
        tmp_path, "fsdp_config: {activation_checkpointing: true}\nactivation_checkpointing: 2\n"
    )
    assert config.activation_checkpointing == 2
    assert said == [
        "activation_checkpointing is set, so fsdp_config.activation_checkpointing is not used for it."
    ]


def test_hybrid_without_a_group_size_says_what_to_set(tmp_path):
    _, (said,) = translated(tmp_path, "fsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}\n")
    assert "Set parallelism.shard" in said


def test_mistakes_name_the_key_as_it_was_written(tmp_path):
    text = (
        VALID + "fsdp_config:\n  sharding_strategy: FUL_SHARD\n  fsdp_ofload_params: true\n  cpu_offload: 7\n"
    )
    assert mistakes(tmp_path, text) == [
        "run.yaml:25: fsdp_config.sharding_strategy: unknown strategy 'FUL_SHARD'. "
        "Did you mean 'FULL_SHARD'?",
        "run.yaml:26: fsdp_config.fsdp_ofload_params: unknown key. Did you mean 'fsdp_offload_params'?",
        "run.yaml:27: fsdp_config.cpu_offload: expected true or false, not 7.",
    ]
