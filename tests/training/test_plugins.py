import pytest
from llmfoundry.utils.registry_utils import save_registry

from foundry_ext.errors import ConfigError
from foundry_ext.training.plugins import load_plugins
from tests.support.configs import VALID, load

PLUGIN = """
import composer, torch
from llmfoundry import registry
from foundry_ext import ComposerHFLlama, TrainSpec, register_train_spec

@registry.callbacks.register_class("bell")
class Bell(composer.Callback):
    def __init__(self, volume, pitch=440): ...

registry.optimizers.register("sgd", func=torch.optim.SGD)
register_train_spec(TrainSpec("mine", ComposerHFLlama, ComposerHFLlama.flavors))
"""


@pytest.fixture
def with_plugin(tmp_path, restored_specs):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    text = VALID.replace("hf_t5", "mine").replace("decoupled_adamw", "sgd")
    with save_registry():
        yield f"{text}code_paths: [{tmp_path}/plugin.py]\n"


def test_a_plugins_keys_are_checked_together_once_it_is_loaded(tmp_path, with_plugin):
    text = with_plugin.replace("z_loss", "zloss").replace("  lr:", "  momentun: 0.9\n  lr:")
    config = load(tmp_path, text + "callbacks:\n  bell: {pich: 1}\n  bel: {}\n")
    with pytest.raises(ConfigError) as caught:
        load_plugins(config)
    assert [
        line.rpartition("/")[2].partition(" Choose")[0] for line in str(caught.value).splitlines()[1:]
    ] == [
        "run.yaml:6: model.zloss: unknown key. Did you mean 'z_loss'?",
        "run.yaml:17: optimizer.momentun: unknown key. Did you mean 'momentum'?",
        "run.yaml:27: callbacks.bell.pich: unknown key. Did you mean 'pitch'?",
        "run.yaml:27: callbacks.bell.volume: required, but not set.",
        "run.yaml:28: callbacks.bel: there is no callback called 'bel'. Did you mean 'bell'?",
    ]


def test_a_second_run_in_the_process_can_use_the_same_file(tmp_path, with_plugin):
    config = load(tmp_path, with_plugin)
    load_plugins(config)
    load_plugins(config)  # importing it again would register `mine` twice


def test_what_a_script_has_registered_needs_no_code_paths(tmp_path, with_plugin):
    without_paths = with_plugin.partition("code_paths")[0]
    with pytest.raises(ConfigError, match=r"no model called 'mine'(.|\n)*no optimizer called 'sgd'"):
        load_plugins(load(tmp_path, without_paths))
    exec(PLUGIN, {})
    load_plugins(load(tmp_path, without_paths))


def test_a_missing_file_is_named(tmp_path, with_plugin):
    with pytest.raises(ConfigError, match=r"run.yaml:24: code_paths.0: .*mean '.*plugin.py'"):
        load_plugins(load(tmp_path, with_plugin.replace("plugin.py", "plugins.py")))


def test_a_config_transform_is_refused(tmp_path, with_plugin):
    (tmp_path / "plugin.py").write_text(PLUGIN + "registry.config_transforms.register('x', func=lambda c: c)")
    with pytest.raises(ConfigError, match="config transform 'x', which this run would not apply"):
        load_plugins(load(tmp_path, with_plugin))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.name=hf_lama", "model.name: .*'hf_lama'. Did you mean 'hf_llama'"),
        ("callbacks.speed_monitor.window=3", "speed_monitor.window: unknown key. Did you mean 'window_size'"),
        ("callbacks.scheduled_gc={}", "scheduled_gc.batch_interval: required"),
        ("optimizer={name: clip_lion, beta: 1}", "optimizer.beta: unknown key. Did you mean 'betas'"),
        ("eval_loader={name: finetuning, dataset: {hf_nam: a}}", "hf_nam: .*Did you mean 'hf_name'"),
        ("eval_loader={name: finetuning, num_worker: 1, dataset: {hf_name: a}}", "mean 'num_workers'"),
        ("eval_loader={name: text, dataset: {local: a, shufle: true}}", "Did you mean 'shuffle'"),
    ],
)
def test_the_libraries_parts_are_checked_against_their_constructors(tmp_path, override, expected):
    with pytest.raises(ConfigError, match=f"^command line: .*{expected}"):
        load_plugins(load(tmp_path, VALID, override))
