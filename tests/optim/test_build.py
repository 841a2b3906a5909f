import copy
from types import SimpleNamespace

import pytest
import torch
from composer.core import Time, Timestamp
from llmfoundry import registry
from torch import nn

from foundry_ext.errors import ConfigError
from foundry_ext.training.built_ins import build_optimizer, build_scheduler


def small_model():
    return nn.ModuleDict({"linear": nn.Linear(2, 2), "norm": nn.LayerNorm(2)})


def test_groups_and_frozen_parameters_follow_foundrys_keys():
    model = small_model()
    config = {
        "name": "adafactor",
        "lr": 0.1,
        "disable_grad": "linear.bias",
        "param_groups": [{"param_str_match": "norm", "lr": 0.5}],
    }
    untouched = copy.deepcopy(config)
    optimizer = build_optimizer(model, config)
    assert config == untouched
    assert [(group["lr"], len(group["params"])) for group in optimizer.param_groups] == [(0.1, 2), (0.5, 2)]
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["linear.bias"]


def test_patterns_see_every_name_of_a_tied_weight():
    model = nn.ModuleDict({"embedding": nn.Embedding(2, 2), "head": nn.Linear(2, 2)})
    model.head.weight = model.embedding.weight
    config = {"name": "decoupled_adamw", "param_groups": [{"param_str_match": "head.weight", "lr": 0.5}]}
    groups = build_optimizer(model, config).param_groups
    assert [[each.ndim for each in group["params"]] for group in groups] == [[1], [2]]
    build_optimizer(model, {"name": "decoupled_adamw", "disable_grad": "head.weight"})
    assert not model.embedding.weight.requires_grad


def test_foundrys_other_names_work_and_its_registry_is_left_alone():
    assert type(build_optimizer(small_model(), {"name": "clip_lion"})).__name__ == "DecoupledClipLion"
    assert type(build_optimizer(small_model(), {"name": "decoupled_adamw"})).__module__.startswith("foundry_")
    assert registry.optimizers.get("decoupled_adamw").__module__.startswith("composer")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "adafator"}, "Did you mean 'adafactor'"),
        ({"lr": 1}, "no optimizer called None"),
        ({"name": "decoupled_adamw", "beta": [0.9, 0.9]}, "unexpected keyword argument 'beta'"),
        ({"name": "decoupled_adamw", "lr": -1}, "learning rate"),
        ({"name": "decoupled_lionw", "lr": 0}, "LR must be"),
        ({"name": "adamw_scaled", "betas": [0.9, 1]}, "betas must be a number"),
        ({"name": "adamw_scaled", "betas": 0.9}, "two numbers"),
        ({"name": "adafactor", "lr": None}, "lr must be a number"),
        ({"name": "adafactor", "eps": 1e-8}, "two numbers"),
        ({"name": "adafactor", "relative_step": True}, "inv_sqrt"),
        ({"name": "adafactor", "disable_grad": "("}, "regular expression"),
        ({"name": "adafactor", "param_groups": [{"lr": 1}]}, "needs a param_str_match"),
        ({"name": "adafactor", "param_groups": [{"param_str_match": "norm", "betas": 1}]}, "groups.betas"),
    ],
)
def test_a_bad_optimizer_section_is_explained(config, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(small_model(), config)


@pytest.mark.parametrize(("pattern", "message"), [("nrom", "matches no parameter"), (".", "is frozen")])
def test_a_pattern_that_matches_nothing_or_everything_is_refused(pattern, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(small_model(), {"name": "adafactor", "disable_grad": pattern})


def multipliers(config, steps):
    scheduler, duration = build_scheduler(config), Time.from_batch(1000)
    return [scheduler(SimpleNamespace(timestamp=Timestamp(batch=s), max_duration=duration)) for s in steps]


@pytest.mark.parametrize("t_warmup", ["100ba", "0.1dur", 100])
def test_the_inverse_square_root_schedule(t_warmup):
    actual = multipliers({"name": "inv_sqrt", "t_warmup": t_warmup}, [0, 50, 100, 400, 900])
    assert actual == pytest.approx([1, 1, 1, 1 / 2, 1 / 3])


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_foundrys_schedule_has_the_same_tail():
    config = {"name": "inv_sqrt_with_warmup", "t_warmup": "100ba", "t_scale": "100ba", "t_cooldown": "0ba"}
    assert multipliers(config, [0, 50, 100, 400, 900]) == pytest.approx([0, 1 / 2, 1, 1 / 2, 1 / 3])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "cosine"}, "Choose from .*cosine_with_warmup"),
        ({"name": "cosine_with_warmup"}, "t_warmup"),
        ({"name": "inv_sqrt", "t_warmup": "0ba"}, "above 0"),
        ({"name": "inv_sqrt", "warmup": "5ba"}, "unexpected keyword argument 'warmup'"),
    ],
)
def test_a_bad_scheduler_section_is_explained(config, message):
    with pytest.raises(ConfigError, match=message):
        build_scheduler(config)


def test_sparse_gradients_are_refused():
    model = nn.Embedding(3, 2, sparse=True)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="dense gradients"):
        build_optimizer(model, {"name": "decoupled_adamw"}).step()
