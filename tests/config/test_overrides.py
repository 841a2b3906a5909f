import pytest

from tests.support.configs import VALID, load, mistakes


def test_overrides_are_typed_and_come_before_references(tmp_path):
    config = load(
        tmp_path,
        VALID,
        "variables.length=128",
        "optimizer={lr: 1e-2, betas: [0.8, 0.9]}",
        "optimizer.betas[1]=0.99",
        "parallelism.tensor=2",
        "run_name=a=${seed}",
        "seed=3",
        "model.config_overrides.num_layers=1",
    )
    assert config.max_seq_len == config.train_loader["dataset"]["max_seq_len"] == 128
    assert config.optimizer == {"name": "decoupled_adamw", "lr": 0.01, "betas": [0.8, 0.99]}
    assert (config.parallelism.tensor, config.run_name) == (2, "a=3")
    assert config.model["config_overrides"] == {"num_layers": 1}


@pytest.mark.parametrize("copy", ["${train_loader}", "*train"])
def test_overriding_a_copied_block_leaves_the_original(tmp_path, copy):
    text = VALID.replace("train_loader:", "train_loader: &train") + f"eval_loader: {copy}\n"
    config = load(tmp_path, text, "eval_loader.dataset.shuffle=false")
    assert config.eval_loader["dataset"] == {**config.train_loader["dataset"], "shuffle": False}
    assert config.train_loader["dataset"]["shuffle"] is True


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["optimizer.lr=fast"], "optimizer.lr: expected a number, but found 'fast'."),
        (["optimiser.lr=1"], "optimiser: unknown key. Did you mean 'optimizer'?"),
        (["variables.lenght=8"], "nothing uses it. Did you mean 'length'?"),
        (["seed"], "write an override as dotted.key=value"),
        (["optimizer.betas=[0.9"], "not valid YAML"),
        (["code_paths=[a.py]", "code_paths.1=b.py"], "code_paths is a list of 1"),
    ],
)
def test_a_wrong_override_is_blamed_on_the_command_line(tmp_path, overrides, expected):
    (message,) = mistakes(tmp_path, VALID, *overrides)
    assert message.startswith("command line: ")
    assert expected in message
